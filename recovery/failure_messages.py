"""User-facing messages for failures and divergences."""

from collections.abc import Iterable

from everstep.recovery.protocol import Divergence, Failure

_MAX_LISTED_SAMPLES = 256


def describe_failure(headline: str, failure: Failure) -> str:
    context = []
    if failure.step:
        context.append(f"step {failure.step}")
    if failure.micro_batch is not None:
        context.append(f"micro-batch {failure.micro_batch}")
    if failure.samples:
        context.append(f"samples {list(failure.samples)}")
    location = f" ({', '.join(context)})" if context else ""
    return f"{headline}{location}:\n\n{failure.details or failure.summary}"


def describe_skip_option(step: int, skip_steps: Iterable[int]) -> str:
    steps = ",".join(map(str, sorted({*skip_steps, step})))
    return (
        f"To go on without that step, give `everstep run` 'skip_steps=[{steps}]'. "
        "A bad sample comes back in every epoch, until it is repaired."
    )


def describe_suspect_steps(trusted_step: int, failed_step: int) -> str:
    return f"Steps {trusted_step + 1} to {failed_step - 1} may have applied a wrong gradient."


def describe_divergence(divergence: Divergence, step: int, skip_steps: Iterable[int] = ()) -> str:
    """Describe the error of the outvoted replicas or, if none was outvoted, of the run."""
    parts = " and ".join(divergence.parts)
    samples = divergence.samples
    match divergence.cause:
        case "non-finite" if divergence.outvoted:
            return f"{parts} was NaN or infinite in step {step}, but not when it was computed again"
        case "non-finite":
            omitted_count = len(samples) - _MAX_LISTED_SAMPLES
            omitted = f" and {omitted_count} more" if omitted_count > 0 else ""
            sample_list = f" (samples {list(samples[:_MAX_LISTED_SAMPLES])}{omitted})" if samples else ""
            return (
                f"step {step} was not applied: {parts} is NaN or infinite{sample_list}. "
                f"The cause is the data or the model, and not one machine. "
                f"{describe_skip_option(step, skip_steps)}"
            )
        case "corrupt" if divergence.outvoted:
            return f"it computed {parts} wrongly in step {step}"
    subject = "it and the majority" if divergence.outvoted else "the replicas"
    return f"{subject} differ in {parts} in step {step}"
