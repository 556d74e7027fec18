//! Deployments that share replicas. Nothing here does any I/O.
//!
//! A pool has a record of its own, which is held, scaled and run like any deployment's, and which callers never see.
//! Its members have no replicas. Each records which of the pool's replicas have loaded it.

use gauntlet_proto::v1::{Deployment, DeploymentSpec, ReplicaState, Scaling};

/// A pool's id is its name after this. No caller's id can hold a `+`.
pub const ID_PREFIX: &str = "pool+";

pub fn id_of(member: &DeploymentSpec) -> Option<String> {
    (!member.pool.is_empty()).then(|| format!("{ID_PREFIX}{}", member.pool))
}

/// What a pool runs, given any of its members. Its cache is sized for the default settings, so that no member's own can
/// keep it from starting.
pub fn spec_of(member: &DeploymentSpec) -> DeploymentSpec {
    let DeploymentSpec { model_artifact, reward_artifact, engine, gpus, takes_adapters, .. } = member.clone();
    DeploymentSpec { model_artifact, reward_artifact, engine, gpus, takes_adapters, ..DeploymentSpec::default() }
}

/// A pool scales as far as any member may, and sleeps only if all may.
pub fn scaling_of(members: impl Iterator<Item = Scaling>) -> Scaling {
    members.fold(Scaling { max_replicas: 1, may_sleep: true }, |all, one| Scaling {
        max_replicas: all.max_replicas.max(one.max_replicas),
        may_sleep: all.may_sleep && one.may_sleep,
    })
}

/// Completes a member's description from its pool's. Until then its addresses are those that have loaded it.
pub fn describe(mut member: Deployment, pool: Option<&Deployment>) -> Deployment {
    let starting = Deployment { state: ReplicaState::Starting.into(), wanted_replicas: 1, ..Deployment::default() };
    let (pool, most) = (pool.unwrap_or(&starting), member.scaling.unwrap_or_default().max_replicas.max(1));
    member.addresses.retain(|address| pool.addresses.contains(address));
    // Members that may not use all the replicas spread over them by a hash.
    member
        .addresses
        .sort_by_cached_key(|address| *blake3::hash(format!("{} {address}", member.id).as_bytes()).as_bytes());
    member.addresses.truncate(most as usize);
    member.addresses.sort_by_key(|address| pool.addresses.iter().position(|theirs| theirs == address));

    let fails_alone = pool.state() == ReplicaState::Ready && member.state() == ReplicaState::Failing;
    let state = match pool.state() {
        _ if !member.addresses.is_empty() => ReplicaState::Ready,
        _ if fails_alone => ReplicaState::Failing,
        ReplicaState::Ready => ReplicaState::Starting,
        state => state,
    };
    Deployment {
        state: state.into(),
        address: member.addresses.first().cloned().unwrap_or_default(),
        process_id: pool.process_id,
        restarts: pool.restarts,
        machines: pool.machines.clone(),
        no_room_for_copy: pool.no_room_for_copy,
        last_error: if fails_alone { member.last_error } else { pool.last_error.clone() },
        no_room_in_pool: fails_alone && member.no_room_in_pool,
        wanted_replicas: pool.wanted_replicas.min(most),
        ..member
    }
}

#[cfg(test)]
mod tests {
    use ReplicaState::{Asleep, Failing, Ready, Starting};

    use super::*;

    fn seen(state: ReplicaState, addresses: &[&str]) -> Deployment {
        let addresses = addresses.iter().map(|&it| it.into()).collect();
        Deployment { state: state.into(), addresses, wanted_replicas: 3, ..Deployment::default() }
    }

    #[test]
    fn a_member_is_ready_only_on_a_live_replica_that_has_loaded_it() {
        for (own, pool, expected) in [
            (seen(Ready, &["a"]), Some(seen(Ready, &["a", "b"])), Ready),
            (seen(Ready, &["a"]), Some(seen(Ready, &["b"])), Starting),
            (seen(Ready, &["a"]), Some(seen(Asleep, &[])), Asleep),
            (seen(Ready, &["a"]), Some(seen(Failing, &[])), Failing),
            (seen(Ready, &["a"]), None, Starting),
            (seen(Failing, &[]), Some(seen(Ready, &["a"])), Failing),
            (seen(Failing, &[]), Some(seen(Starting, &[])), Starting),
        ] {
            assert_eq!(describe(own, pool.as_ref()).state(), expected, "{pool:?}");
        }
    }

    #[test]
    fn members_keep_to_their_own_limit_and_spread_over_the_replicas() {
        let pool = seen(Ready, &["a", "b", "c"]);
        let of = |id: u32, max_replicas| {
            let scaling = Some(Scaling { max_replicas, may_sleep: false });
            describe(Deployment { id: id.to_string(), scaling, ..pool.clone() }, Some(&pool))
        };
        assert_eq!([0, 1, 2, 9].map(|most| of(0, most).addresses.len()), [1, 1, 2, 3]);
        assert_eq!(std::collections::HashSet::<_>::from_iter((0..30).map(|id| of(id, 1).address)).len(), 3);
    }
}
