"""Each example, run as a user would run it, prints on hlow what it prints on XLA."""

import re
import runpy
from pathlib import Path

import pytest
from support.processes import run_script

EXAMPLES = Path(__file__).parents[1] / "examples"
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


def outputs(example, *arguments):
    """What it prints on hlow, and on XLA."""
    for platform in "hlow", "cpu":
        script = f"""
            import runpy, sys, jax
            sys.argv[1:] = {arguments!r}
            runpy.run_path({str(EXAMPLES / example)!r}, run_name="__main__")
            assert ("hlow" in jax.devices()[0].device_kind) == {platform == "hlow"}
        """
        # Measuring coverage would slow the libraries' own Python, which is most of the time here.
        yield run_script(script, JAX_PLATFORMS=platform, COVERAGE_PROCESS_CONFIG="")


def download(example, function, model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        runpy.run_path(str(EXAMPLES / example))[function](model)
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def test_gpt2_gives_xlas_tokens():
    download("gpt2.py", "download", "distilbert/distilgpt2")
    ours, theirs = outputs("gpt2.py", "One, two, three, four, five,", "--tokens=24", "--temperature=0.3")
    assert ours == theirs
    assert "five, six, seven" in ours


def test_smollm_gives_xlas_tokens():
    download("smollm.py", "folder_of", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ours, theirs = outputs("smollm.py", "What is the capital of France?", "--tokens=8", "--weights=int8")
    assert ours == theirs
    assert "Paris" in ours


@pytest.mark.parametrize(
    ("library", "example", "arguments", "tolerance"),
    [
        ("flax", "flax_training.py", ["--steps=8"], 1e-3),
        ("diffrax", "diffrax_solve.py", ["--steps=3"], 1e-7),
        ("numpyro", "numpyro_nuts.py", ["--warmup=20", "--samples=50"], 1e-3),
    ],
)
def test_results_are_xlas(library, example, arguments, tolerance):
    pytest.importorskip(library)
    ours, theirs = ([float(x) for x in NUMBER.findall(text)] for text in outputs(example, *arguments))
    assert theirs and ours == pytest.approx(theirs, abs=tolerance)
