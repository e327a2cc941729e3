"""jedic verify"""

from jedic.cli import output
from jedic.cli.flags import BackendOption, BundleArgument, PluginOption


def command(
    bundle: BundleArgument, plugin: PluginOption = None, backend: BackendOption = None
) -> None:
    """Check a bundle's hashes, then run its self-test on this machine's devices."""
    from jedic.autobuild import ensure_built
    from jedic.bundle.reader import Bundle
    from jedic.errors import listed
    from jedic.runtime.selftest import verify

    if (opened := Bundle(bundle)).manifest.self_test is not None:
        with output.progress() as progress:
            ensure_built(opened, backend, plugins=plugin or (), progress=progress)
    verdict = verify(bundle, plugins=plugin or (), backend=backend)
    output.say(f"All {verdict.files} files of {bundle} match their hashes.")
    if not verdict.checks:
        output.say("It was compiled without a self-test, so only the hashes were checked.")
        return
    output.table(
        [">stage", "device", "worst output", ">relative error", ">allowed", "result"],
        [
            [
                check.stage,
                check.device,
                check.tensor or "-",
                f"{check.error:.1e}" if check.tensor else "-",
                f"{check.tolerance:.2g}",
                "ok" if check.passed else "FAILED",
            ]
            for check in verdict.checks
        ],
    )
    if verdict.skipped:
        output.say(
            f"Not compared, as rounding may reorder or resize them: {listed(verdict.skipped)}"
        )
    verdict.require_pass()
    where = "as a reference run on the CPU" if verdict.is_reference else "on this machine's devices"
    output.say(f"The self-test passed {where}.")
