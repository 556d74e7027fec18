use super::*;

fn desired(id: &str, model: &str) -> Desired {
    let spec = DeploymentSpec { model_artifact: model.into(), ..DeploymentSpec::default() };
    Desired { id: id.into(), spec, traceparent: String::new() }
}

fn ids(records: Vec<Record>) -> Vec<String> {
    records.into_iter().map(|record| record.desired.id).collect()
}

fn ready() -> Deployment {
    Deployment { state: ReplicaState::Ready.into(), address: "127.0.0.1:1".into(), ..Deployment::default() }
}

/// Returns a store with one deployment, "a", which the lease "first" holds and has observed as ready.
async fn held(location: &Location) -> Store {
    let store = Store::open(location).await.unwrap();
    store.put(&desired("a", "x"), None).await.unwrap();
    store.renew("first").await.unwrap();
    assert_eq!(ids(store.claim("first").await.unwrap()), ["a"]);
    assert!(store.observe("first", "a", 2, &ready()).await.unwrap());
    store
}

async fn a_repeated_put_renews_the_lifetime_unless_its_spec_differs(location: Location) {
    let store = Store::open(&location).await.unwrap();
    for (id, model, expires_at) in [("a", "x", 10), ("a", "x", 30), ("b", "x", 10), ("b", "y", 30)] {
        assert_eq!(store.put(&desired(id, model), Some(expires_at)).await.unwrap().unwrap().desired, desired(id, "x"));
    }
    store.end_expired(20).await.unwrap();
    assert_eq!(ids(store.list("", 10).await.unwrap()), ["a"]);
    assert!(store.get("b").await.unwrap().unwrap().ending);
    assert_eq!(store.get("a\0").await.unwrap(), None);
}

async fn copies_that_claim_at_once_never_share_a_deployment(location: Location) {
    let store = Store::open(&location).await.unwrap();
    for number in 0..20 {
        store.put(&desired(&number.to_string(), "x"), None).await.unwrap();
        let claims = futures::future::try_join_all(["p", "q", "r"].map(|lease| store.claim(lease))).await.unwrap();
        assert_eq!(claims.concat().len(), number + 1);
    }
}

async fn a_lease_that_was_renewed_meanwhile_is_not_revoked(location: Location) {
    let store = held(&location).await;
    let (lease, renewals) = store.renew("second").await.unwrap().remove(0);
    store.renew("first").await.unwrap();
    store.revoke(&lease, renewals).await.unwrap();
    store.free_abandoned(false).await.unwrap();
    assert!(store.claim("second").await.unwrap().is_empty());
}

async fn a_takeover_keeps_the_scale_and_forgets_only_replicas_that_died(location: Location) {
    let store = held(&location).await;
    for (old, new, live_on, state) in
        [("first", "second", true, ReplicaState::Ready), ("second", "third", false, ReplicaState::Starting)]
    {
        store.renew(new).await.unwrap();
        store.revoke(old, 0).await.unwrap();
        store.free_abandoned(live_on).await.unwrap();
        let record = store.claim(new).await.unwrap().remove(0);
        assert_eq!((record.state(), record.wanted), (state, 2));
        assert!(!store.observe(old, "a", 1, &ready()).await.unwrap());
    }
}

async fn a_deleted_deployment_stays_until_its_holder_has_ended_it(location: Location) {
    let store = held(&location).await;
    store.forget("first", "a").await.unwrap();
    store.end("a").await.unwrap();
    store.forget("second", "a").await.unwrap();
    assert!(store.put(&desired("a", "x"), None).await.unwrap().unwrap().ending);
    store.forget("first", "a").await.unwrap();
    assert_eq!(store.get("a").await.unwrap(), None);
}

async fn its_bounds_and_calls_to_wake_reach_the_holder(location: Location) {
    let (store, scaling) = (held(&location).await, Scaling { max_replicas: 3, may_sleep: true });
    store.scale("a", scaling).await.unwrap();
    store.wake("a").await.unwrap();
    let record = store.claim("first").await.unwrap().remove(0);
    assert_eq!((record.scaling, record.wakes), (scaling, 1));
}

fn member(id: &str, model: &str) -> Desired {
    let mut member = desired(id, model);
    member.spec.pool = "p".into();
    member
}

async fn one_copy_holds_a_pool_for_as_long_as_it_has_members(location: Location) {
    let store = Store::open(&location).await.unwrap();
    for id in ["a", "b"] {
        store.put(&member(id, "x"), None).await.unwrap();
    }
    let claims = futures::future::try_join_all(["first", "second"].map(|lease| store.claim(lease))).await.unwrap();
    let (holder, other) = if claims[0].is_empty() { ("second", "first") } else { ("first", "second") };
    let [pool] = <[_; 1]>::try_from(claims.concat()).unwrap();
    assert_eq!([ids(pool.members), ids(store.list("", 10).await.unwrap())], [["a", "b"], ["a", "b"]]);

    store.end("a").await.unwrap();
    store.forget_member(other, "pool+p", "a").await.unwrap();
    assert!(store.get("a").await.unwrap().is_some() && !store.claim(holder).await.unwrap()[0].ending);
    store.forget_member(holder, "pool+p", "a").await.unwrap();
    store.end("b").await.unwrap();
    assert!(store.get("a").await.unwrap().is_none() && store.claim(holder).await.unwrap()[0].ending);

    // A member that arrives while its pool ends gets a new one.
    store.put(&member("c", "x"), None).await.unwrap();
    store.forget(holder, "pool+p").await.unwrap();
    assert!(!store.claim(holder).await.unwrap()[0].ending);
}

async fn a_pool_takes_a_members_artifact_only_once_it_has_no_replica(location: Location) {
    let store = Store::open(&location).await.unwrap();
    let artifact = async || store.claim("first").await.unwrap().remove(0).desired.spec.model_artifact;
    store.put(&member("a", "x"), None).await.unwrap();
    artifact().await;
    store
        .observe("first", "pool+p", 1, &Deployment { addresses: vec!["127.0.0.1:1".into()], ..ready() })
        .await
        .unwrap();
    store.put(&member("b", "y"), None).await.unwrap();
    store.end("a").await.unwrap();
    assert_eq!(artifact().await, "x");
    store.observe("first", "pool+p", 1, &Deployment::default()).await.unwrap();
    assert_eq!(artifact().await, "y");
}

async fn machines_are_leased_all_or_none_until_the_lease_ends(location: Location) {
    let store = Store::open(&location).await.unwrap();
    let lease = async |holder, machines: &[&str], now| {
        let machines = Vec::from_iter(machines.iter().map(ToString::to_string));
        store.lease_machines(holder, &machines, [now, now + 10]).await.unwrap()
    };
    assert!(lease("a", &["x"], 0).await && !lease("b", &["y", "x"], 1).await && lease("c", &["y"], 2).await);
    assert!(lease("a", &["x"], 9).await && !lease("b", &["x"], 15).await);
    assert_eq!(store.leased_machines(15).await.unwrap(), ["x".to_owned()].into());
    assert!(lease("b", &["x"], 19).await && !lease("a", &["x"], 20).await);
    store.release_machines("b").await.unwrap();
    let rivals = futures::future::join_all(["p", "q", "r"].map(|holder| lease(holder, &["x"], 21))).await;
    assert_eq!(rivals.into_iter().filter(|won| *won).count(), 1);
}

gauntlet_db::on_both_databases!(
    machines_are_leased_all_or_none_until_the_lease_ends,
    one_copy_holds_a_pool_for_as_long_as_it_has_members,
    a_pool_takes_a_members_artifact_only_once_it_has_no_replica,
    a_repeated_put_renews_the_lifetime_unless_its_spec_differs,
    copies_that_claim_at_once_never_share_a_deployment,
    a_lease_that_was_renewed_meanwhile_is_not_revoked,
    a_takeover_keeps_the_scale_and_forgets_only_replicas_that_died,
    a_deleted_deployment_stays_until_its_holder_has_ended_it,
    its_bounds_and_calls_to_wake_reach_the_holder,
);
