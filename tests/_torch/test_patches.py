"""Each temporary patch is undone, even after an error, and spares other threads where it can."""

import cProfile
import gc
import logging
import os
import subprocess
import sys
import threading

import pytest
import torch

from fxpipe._torch import patches


class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)


def process_state():
    return (
        vars(torch.autograd.Function)["apply"],
        (print, sys.stdout, sys.stderr, sys.getprofile()),
        (logging.Logger.handle, logging.root.manager.disable),
        (gc.isenabled(), dict(os.environ)),
    )


@pytest.mark.parametrize(
    "patch",
    [
        lambda: patches.intercept_function_apply(print),
        lambda: patches.replace_print(repr),
        lambda: patches.profile_hook(lambda *event: None),
        lambda: patches.filter_output(bool),
        lambda: patches.environment({"FXPIPE_CACHE": "elsewhere", "FXPIPE_UNSET": "1"}),
        patches.suppress_output,
        patches.paused_garbage_collection,
    ],
)
def test_a_patch_is_undone_after_an_error(patch):
    before = process_state()
    with pytest.raises(KeyError), patch():
        assert process_state() != before
        raise KeyError
    assert process_state() == before


def test_only_the_intercepting_thread_has_its_custom_functions_redirected():
    x, elsewhere = torch.ones(()), []
    with patches.intercept_function_apply(lambda function, x: function):
        assert Doubles.apply(x) is Doubles
        assert patches.original_function_apply(Doubles, x) == 2
        thread = threading.Thread(target=lambda: elsewhere.append(Doubles.apply(x)))
        thread.start()
        thread.join()
    assert elsewhere == [2]


def test_a_shadowed_builtin_lasts_until_its_last_user_leaves():
    namespace, replacements = {"type": "the module's own"}, {"len": abs, "type": abs}
    places = [(namespace, "len"), (namespace, "type")]
    with patches.shadow_builtins(places, replacements):
        with patches.shadow_builtins(places, replacements):
            pass
        assert namespace == {"len": abs, "type": "the module's own"}
    assert namespace == {"type": "the module's own"}


def test_cprofile_goes_on_after_our_profile_hook():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        with patches.profile_hook(None):
            pass
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]


def test_importing_the_patches_does_not_import_torch():
    script = "import sys, fxpipe._torch.patches; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
