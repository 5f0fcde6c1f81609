import json

import numpy as np
import pytest

from flowbal.cli import main


def test_diagnose_writes_a_picture_and_sound_figures_for_each_study(tmp_path, capsys):
    assert main(["diagnose", "--output-dir", str(tmp_path), "--steps", "3", "--seeds", "1"]) == 0
    report = json.loads((tmp_path / "diagnostics.json").read_text())
    assert {picture.stem for picture in tmp_path.glob("*.png")} == set(report)
    assert f"gated {report['shaping']['success']['gated']:.3f}" in capsys.readouterr().out

    curves = report["false_confidence"]["success"]
    assert (np.diff(curves["gated"]) > 0).all() and (np.diff(curves["ungated"]) < 0).all()
    gated, ungated = (np.array(report["guidance_map"]["maps"][name]["success_gain"]) for name in ("gated", "ungated"))
    assert gated[1:].min() > 0 > ungated[1:, 0].max()
    assert gated[:, -1] == pytest.approx(ungated[:, -1])  # a reliable teacher leaves the gate nothing to do
    kl = report["minimum_kl_path"]["kl"]
    assert np.less(kl["target"], kl["mixture"]).all()
    risk = report["contrast_risk"]["risk_ratio"]
    assert risk["simulated"] == pytest.approx(risk["exact"], rel=0.15)


def test_bad_arguments_exit_2(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["diagnose", "--output-dir", str(tmp_path / "file")]) == 2
    assert "cannot make the folder" in capsys.readouterr().err
    assert main(["diagnose", "--output-dir", str(tmp_path), "--seeds", "0"]) == 2
