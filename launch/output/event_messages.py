"""Formats events as messages for the user."""

from rich.filesize import decimal

from everstep.goodput.events import Event
from everstep.recovery.failure_messages import describe_suspect_steps


def describe_incident(event: Event) -> str | None:
    """Return the message for `event`, or `None` if events of its kind are not printed."""
    if line := _describe_checkpointing(event) or _describe_job(event) or _describe_cluster(event):
        return line
    match event:
        case {"kind": "injected", "fault": fault, "rank": rank, "phase": phase}:
            description = f"gets the fault {fault} (rank {rank}, phase {phase})"
        case {"kind": "straggler", "ratio": ratio}:
            description = (
                f"is {ratio:.1f} times slower than the others. A spare, if there is one, gets its lane."
            )
        case {"kind": "drained"}:
            description = "has handed its work over"
        case {"kind": "ejected", "cause": "hung" | "frozen", "summary": summary, "replica": replica}:
            description = f"ejected: {summary}. Its stacks are in logs/replica-{replica}/."
        case {"kind": "ejected", "summary": summary}:
            description = f"ejected: {summary}"
        case {"kind": "took_over", "lane": lane}:
            description = f"took over lane {lane}"
        case {"kind": "rejoined", "lane": lane, "away_s": away_s}:
            description = (
                f"rejoined {'as a spare' if lane is None else f'in lane {lane}'} after {away_s:.1f} s"
            )
        case {"kind": "gave_up"}:
            description = "will not be restarted"
        case _:
            return None
    return f"step {event['step']}: replica {event['replica']} {description}"


def _describe_job(event: Event) -> str | None:
    match event:
        case {"kind": "injected", "step": step, "fault": fault, "host": host} if "replica" not in event:
            if host:
                target = f"host {host}"
            elif "kill_" in fault:
                target = "the job"
            else:
                target = "the checkpoint writer"
            return f"step {step}: {target} gets the fault {fault}"
        case {"kind": "service_restarted", "service": service}:
            host_text = f" of {event['host']}" if "host" in event else ""
            return f"The {service}{host_text} was restarted."
        case {"kind": "host_lost", "step": step, "host": host, "summary": summary}:
            return f"step {step}: host {host} is lost: {summary}"
        case {"kind": "host_back", "host": host}:
            return f"Host {host} is back."
        case {"kind": "stuck", "step": step}:
            return f"step {step}: all replicas are waiting for each other, so they reconnect"
        case {"kind": "paused", "replicas": replicas, "needed": needed}:
            return f"Only {replicas} of min_replicas={needed} are up. Saving, and waiting for more."
        case {"kind": "unpaused"}:
            return "Training continues."
        case {"kind": "audits_off", "step": step}:
            return f"step {step}: the kernels don't give the same gradient each time, so audits are off"
    return None


def _describe_cluster(event: Event) -> str | None:
    match event:
        case {
            "kind": "placed",
            "tier": "in-rack spare" | "another rack" as tier,
            "hosts": hosts,
            "rack": rack,
        }:
            host_text = ", ".join(hosts) if [rack] == hosts else f"{', '.join(hosts)} ({tier}: {rack})"
            return f"Replica {event['replica']} starts again on {host_text}"
        case {"kind": "unplaced", "replica": replica}:
            return f"Replica {replica} waits for hosts: no rack has capacity for it."
        case {"kind": "gpu_warning" | "gpu_failure" as kind, "host": host, "reason": reason}:
            return f"Host {host} has a GPU {kind.removeprefix('gpu_')}: {reason}"
        case {"kind": "quarantined", "host": host}:
            return f"Host {host} is quarantined until it passes a check."
        case {"kind": "host_cleared", "host": host}:
            return f"Host {host} has passed its check, and may be used again."
        case {"kind": "host_noticed", "host": host}:
            return f"Host {host} has received a preemption notice."
        case {"kind": "controller_moved", "host": host, "old_host": old_host}:
            return f"The controller has moved from {old_host} to {host}."
        case {"kind": "power_not_held", "reason": reason}:
            return f"The power budget is NOT held: {reason}"
    return None


def _describe_checkpointing(event: Event) -> str | None:
    match event:
        case {"kind": "restored", "step": step, "tier": tier, "location": location}:
            lines = [
                *event["skipped"],
                f"step {step}: restored from {'memory' if tier == 'memory' else location}",
            ]
            if event["differences"]:
                lines.append(
                    f"This run differs from the one that saved it in {', '.join(event['differences'])}."
                )
            return "\n".join(lines)
        case {"kind": "stopping"}:
            return "Stopping after this step, and saving. Ctrl-C now ends the job at once."
        case {"kind": "restarting"}:
            return "No replica has a usable state. All restart, from a snapshot or else from step 1."
        case {"kind": "rolled_back", "step": step, "trusted_step": trusted_step}:
            description = (
                f"an audit failed repeatedly. {describe_suspect_steps(trusted_step, step)} They are undone."
            )
        case {"kind": "saved", "location": location, "bytes": byte_count}:
            description = f"saved {location} ({decimal(byte_count)})"
        case {"kind": "save_failed", "error": error}:
            description = f"NOT saved: {error}"
        case {"kind": "snapshot_failed", "error": error}:
            description = f"no snapshot was taken: {error}"
        case {"kind": "staging_moved", "error": error}:
            description = f"snapshots are staged in the run directory from now on: {error}"
        case _:
            return None
    return f"step {event['step']}: {description}"
