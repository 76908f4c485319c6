"""Says which nodes have not come to the rendezvous, and why no leader has."""

from healrun_policies.units import plural

from .cluster import Cluster


def who_is_missing(cluster: Cluster, needed: int, endpoint: str) -> str:
    infos = list(cluster.present.values())
    names = ", ".join(info.name for info in infos[:8]) + (" and more" if len(infos) > 8 else "")
    parts = [f"{len(infos)} of {plural(needed, 'node')} came ({names})"]
    ranks = {info.node_rank for info in infos}
    if None not in ranks and (absent := [str(n) for n in range(needed) if n not in ranks]):
        parts.append(f"node rank {', '.join(absent[:16])} did not")
    troubles = [text for topic, text in cluster.troubles.items() if topic != "endpoint"]
    parts += troubles or [f"the others' logs say what keeps them from {endpoint}"]
    return "; ".join(parts)


def why_no_leader(cluster: Cluster) -> str:
    return "; ".join(cluster.troubles.values()) or "no node answers"
