"""One declaration gives each option's Python keyword, documentation and flag."""

import inspect
from pathlib import Path

import pytest

import edgecount
from edgecount.options import CountOptions, ReplayOptions, RunOptions, parse_options

PUBLIC_FUNCTIONS = "bench count demo doctor estimate_population open_review read_telemetry replay report_flight run"


@pytest.mark.parametrize("name", [*PUBLIC_FUNCTIONS.split(), "simulate_flight"])
def test_each_parameter_of_a_public_function_is_named_and_documented(name):
    function = getattr(edgecount, name)
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert f"\n    {parameter.name}: " in inspect.getdoc(function)


def test_the_signature_has_the_defaults_and_the_positional_parameters():
    parameters = inspect.signature(edgecount.replay).parameters
    assert parameters["paths"].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    assert parameters["out"].default is inspect.Parameter.empty
    assert (parameters["mount_pitch"].default, parameters["gimbal"].default) == (-90, True)


def test_dir_lists_the_public_names_and_each_one_resolves():
    assert {*PUBLIC_FUNCTIONS.split(), "Summary", "Detector", "Detections", "InputError"} <= set(dir(edgecount))
    assert all(getattr(edgecount, name) for name in edgecount.__all__)


def test_an_explicit_default_is_distinct_from_an_omitted_option():
    options = parse_options(ReplayOptions, paths="a", out="b", model="penguin", mount_pitch=-90, marine=None)
    assert options.explicit_names == {"paths", "out", "model", "mount_pitch"}
    assert (options.paths, options.marine) == ([Path("a")], False)


@pytest.mark.parametrize(
    "arguments, keywords, error_type, message",
    [
        (["a"], {"out": "b", "overlai": True}, edgecount.InputError, "did you mean overlay"),
        (["a"], {}, edgecount.InputError, "out is required"),
        (["a", "b"], {}, TypeError, "too many positional"),
        (["a"], {"out": "b", "paths": "c"}, TypeError, "multiple values"),
    ],
)
def test_a_wrong_call_names_the_parameter(arguments, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        edgecount.count(*arguments, model="penguin", **keywords)


@pytest.mark.parametrize(
    "options_class, values, unstored_names",
    [
        (CountOptions, {"paths": "a"}, {"model", "species"}),
        (ReplayOptions, {"paths": "a"}, {"model", "simulated", "species"}),
        (RunOptions, {"source": "csi:0"}, {"model", "token"}),
    ],
)
def test_every_option_is_stored_with_the_run_unless_it_is_exempt(options_class, values, unstored_names):
    stored = parse_options(options_class, model="penguin", out="b", **values).to_json()
    assert set(stored) == {spec.name for spec in options_class.list_specs()} - unstored_names
