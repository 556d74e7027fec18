//! Keeps a pool's members on its replicas. It tells each replica the whole list again and again, so a replica that
//! was restarted, or a deployer that takes over, needs no history.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use gauntlet_proto::v1::{Deployment, ReplicaState, SetTenantsRequest, Tenant, TenantState, TenantStatus};
use gauntlet_spine::client::{self, Channel};
use sea_orm::DbErr;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::backend::{Backend, Observed};
use crate::scaler::{Load, ScalingArgs};
use crate::store::{Record, Store};

const INTERVAL: Duration = Duration::from_secs(1);
/// The interval while a member is loading or draining, since a caller is then waiting.
const SHORT_INTERVAL: Duration = Duration::from_millis(50);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// A replica's tenants by id, or `None` if it did not answer.
type Answer = Option<HashMap<String, TenantStatus>>;
/// Whether a member's adapter is where the replicas can read it, or why not. It is `None` during the first attempt.
type Fetched = Option<Result<(), String>>;

pub struct Host<'a> {
    pub store: &'a Store,
    pub backend: &'a Arc<dyn Backend>,
    pub lease: &'a str,
    pub scaling: ScalingArgs,
    pub drain: Duration,
}

/// What is kept of a member between passes.
struct Guest {
    fetched: watch::Receiver<Fetched>,
    _fetching: Option<AbortOnDropHandle<()>>,
    ending_since: Option<Instant>,
}

impl Host<'_> {
    /// Runs until a channel closes. It reports the pool's load to `load`.
    pub async fn run(
        &self,
        mut pool: watch::Receiver<Record>,
        mut observed: watch::Receiver<Observed>,
        load: watch::Sender<Option<Load>>,
    ) {
        let (mut guests, mut channels) = (HashMap::new(), HashMap::new());
        // The previous holder's records stand until the back end has seen the replicas.
        let mut woken = observed.changed().await;
        while woken.is_ok() {
            let (record, addresses) =
                (pool.borrow_and_update().clone(), observed.borrow_and_update().addresses.clone());
            guests.retain(|id, _| record.members.iter().any(|member| member.desired.id == *id));
            for member in &record.members {
                guests.entry(member.desired.id.clone()).or_insert_with(|| self.receive(&record, member));
            }
            channels.retain(|address, _| addresses.contains(address));
            for address in &addresses {
                channels.entry(address.clone()).or_insert_with(|| Channel::new(address).ok());
            }

            let request = request_of(&record, &guests);
            let answers = join_all(addresses.iter().map(|address| ask(channels[address].clone(), &request))).await;
            let answers = Vec::from_iter(addresses.into_iter().zip(answers));
            load.send_replace(self.load(&record, &answers));
            let is_settled = self.record(&record, &mut guests, &answers).await.unwrap_or_else(|error| {
                tracing::warn!(pool = record.desired.id, %error, "cannot record its members yet");
                true
            });
            woken = tokio::select! {
                woken = pool.changed() => woken,
                woken = observed.changed() => woken,
                () = sleep(if is_settled { INTERVAL } else { SHORT_INTERVAL }) => Ok(()),
            };
        }
    }

    fn receive(&self, pool: &Record, member: &Record) -> Guest {
        self.backend.join(&pool.desired.id, &member.desired.id);
        let key = member.desired.spec.adapter_artifact.parse().ok();
        let Some((key, artifacts)) = key.zip(self.backend.fetches_into().cloned()) else {
            return Guest { fetched: watch::channel(Some(Ok(()))).1, _fetching: None, ending_since: None };
        };
        let (report, fetched) = watch::channel(None);
        let fetch = async move {
            loop {
                let held = artifacts.hold(&key).await;
                report.send_replace(Some(held.as_ref().map(drop).map_err(ToString::to_string)));
                // Holding the artifact keeps it in the cache, for replicas that start later.
                if held.is_ok() { std::future::pending().await } else { sleep(INTERVAL).await }
            }
        };
        Guest { fetched, _fetching: Some(AbortOnDropHandle::new(tokio::spawn(fetch))), ending_since: None }
    }

    /// A member adds no more to the load than the replicas that it may use can take.
    fn load(&self, pool: &Record, answers: &[(String, Answer)]) -> Option<Load> {
        let answers = answers.iter().map(|(_, answer)| answer.as_ref()).collect::<Option<Vec<_>>>()?;
        let mut load = Load::default();
        for member in &pool.members {
            let own = || answers.iter().filter_map(|answer| answer.get(&member.desired.id));
            let most = member.scaling.max_replicas.max(1).saturating_mul(self.scaling.queue_target);
            load.depth += own().map(|status| status.requests).sum::<u32>().min(most);
            load.seen += own().map(|status| status.requests_seen).sum::<u64>();
        }
        let is_loading = answers.iter().flat_map(|it| it.values()).any(|it| it.state() == TenantState::Loading);
        (!answers.is_empty() && !is_loading).then_some(load)
    }

    /// Records where each member is served, and removes those that have ended. Returns false while any is on its way.
    async fn record(
        &self,
        pool: &Record,
        guests: &mut HashMap<String, Guest>,
        answers: &[(String, Answer)],
    ) -> Result<bool, DbErr> {
        let (pool_id, mut is_settled) = (&pool.desired.id, true);
        for member in &pool.members {
            let (id, guest) = (&member.desired.id, guests.get_mut(&member.desired.id).expect("it was received"));
            if !member.ending {
                let served = served(member, &guest.fetched.borrow(), answers);
                is_settled &= answers.is_empty() || served.state() != ReplicaState::Starting;
                if !member.shows(member.wanted, &served) {
                    self.store.observe_member(self.lease, pool_id, id, &served).await?;
                }
            // The last member ends with its pool, so that its deletion returns once the replicas have stopped.
            } else if pool.members.iter().any(|other| !other.ending) {
                let is_gone = answers.iter().all(|(_, answer)| answer.as_ref().is_some_and(|it| !it.contains_key(id)));
                if is_gone || guest.ending_since.get_or_insert_with(Instant::now).elapsed() > self.drain {
                    self.backend.leave(id);
                    self.store.forget_member(self.lease, pool_id, id).await?;
                } else {
                    is_settled = false;
                }
            }
        }
        Ok(is_settled)
    }
}

fn request_of(pool: &Record, guests: &HashMap<String, Guest>) -> SetTenantsRequest {
    let is_wanted = |member: &&Record| !member.ending && *guests[&member.desired.id].fetched.borrow() == Some(Ok(()));
    let tenant = |Record { desired, .. }: &Record| Tenant {
        id: desired.id.clone(),
        chat_settings: desired.spec.chat_settings.clone(),
        adapter_artifact: desired.spec.adapter_artifact.clone(),
        traceparent: desired.traceparent.clone(),
    };
    SetTenantsRequest {
        pool_id: pool.desired.id.clone(),
        tenants: pool.members.iter().filter(is_wanted).map(tenant).collect(),
    }
}

async fn ask(replica: Option<Channel>, request: &SetTenantsRequest) -> Answer {
    let mut replica = replica?.tenants();
    let response = timeout(CALL_TIMEOUT, replica.set_tenants(client::within(CALL_TIMEOUT, request.clone()))).await;
    // A draining tenant comes last, and must not hide a new one of the same id.
    Some(response.ok()?.ok()?.into_inner().tenants.into_iter().rev().map(|it| (it.id.clone(), it)).collect())
}

/// Which replicas serve a member, and why none does. One that did not answer is taken to be as it was.
fn served(member: &Record, fetched: &Fetched, answers: &[(String, Answer)]) -> Deployment {
    let status = |answer: &Answer| answer.as_ref()?.get(&member.desired.id).cloned();
    let serves = |(address, answer): &&(String, Answer)| match answer {
        Some(_) => status(answer).is_some_and(|status| status.state() == TenantState::Ready),
        None => member.addresses().contains(address),
    };
    let addresses = Vec::from_iter(answers.iter().filter(serves).map(|(address, _)| address.clone()));
    let refusal = answers.iter().filter_map(|(_, answer)| status(answer)).find(|status| !status.error.is_empty());
    let no_room_in_pool = refusal.as_ref().is_some_and(|status| status.state() == TenantState::NoRoom);
    let error = fetched.clone().and_then(Result::err).or(refusal.map(|status| status.error));
    let state = match (addresses.is_empty(), &error) {
        (false, _) => ReplicaState::Ready,
        (true, Some(_)) => ReplicaState::Failing,
        (true, None) => ReplicaState::Starting,
    };
    let last_error = error.unwrap_or_default();
    Deployment { state: state.into(), addresses, last_error, no_room_in_pool, ..Deployment::default() }
}
