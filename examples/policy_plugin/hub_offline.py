"""An example policy: when the Hugging Face Hub cannot be reached, go on from the local cache.

Install it beside healrun with `pip install ./examples/policy_plugin`.
"""

from healrun_policies import Cause, Grade, Remedy, cures

OFFLINE = Remedy(
    name="hub_offline",
    grade=Grade.EXACT,
    reason="the Hub is out of reach, so models come from the local cache",
    fix="download the models beforehand, and set HF_HUB_OFFLINE=1",
    env={"HF_HUB_OFFLINE": "1"},
)


@cures(Cause.USER_ERROR, Cause.NETWORK)
def policy(diagnosis, plan, history):
    # Yielding nothing leaves the failure to the next policy.
    if "huggingface.co" in diagnosis.facts.get("error", "") and not plan.has(OFFLINE.name):
        yield OFFLINE
