//! Supervises one deployment while this copy holds it: scales it, has the back end run it, and records its state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use gauntlet_proto::v1::{GetReplicaRequest, Scaling};
use gauntlet_spine::client::{self, Channel};
use gauntlet_spine::trace;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::backend::{Backend, Observed};
use crate::host::Host;
use crate::scaler::{Load, Scaler, ScalingArgs};
use crate::store::{Record, Store};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const LOOK_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Supervisor {
    pub store: Store,
    pub backend: Arc<dyn Backend>,
    pub lease: String,
    pub scaling: ScalingArgs,
    pub drain_seconds: u32,
}

impl Supervisor {
    /// Returns when the deployment has been removed, or when `record` has closed and the back end has let it go.
    pub async fn supervise(&self, mut record: watch::Receiver<Record>) {
        let first = record.borrow().clone();
        if !first.ending {
            let (want, wanted) = watch::channel(first.wanted);
            let (report, observed) = watch::channel(Observed::default());
            let running = self.backend.keep_running(&first.desired, wanted.clone(), report);
            let (report_load, load) = watch::channel(None);
            let (drain, Self { store, backend, lease, scaling, .. }) =
                (Duration::from_secs(self.drain_seconds.into()), self);
            let host = Host { store, backend, lease, scaling: *scaling, drain };
            // This future owns `want`. Dropping that closes the channel, which tells the back end to stop.
            let steering = async {
                tokio::select! {
                    () = self.scale(record.clone(), want, observed.clone(), load) => {}
                    () = host.run(record.clone(), observed.clone(), report_load), if first.desired.is_pool() => {}
                    () = self.publish(record.clone(), wanted, observed.clone()) => {}
                    _ = record.wait_for(|record| record.ending) => {}
                }
            };
            tokio::join!(running, steering);
        }
        while record.borrow().ending && record.has_changed().is_ok() {
            let ending = record.borrow().clone();
            match self.remove(&ending).await {
                Ok(()) => return,
                Err(error) => tracing::warn!(deployment = first.desired.id, "cannot remove it yet: {error:#}"),
            }
            sleep(RETRY_AFTER).await;
        }
    }

    async fn remove(&self, Record { desired, members, .. }: &Record) -> anyhow::Result<()> {
        self.backend.remove(desired).await?;
        for Record { desired: member, .. } in members.iter().filter(|member| member.ending) {
            self.backend.leave(&member.id);
            self.store.forget_member(&self.lease, &desired.id, &member.id).await?;
        }
        Ok(self.store.forget(&self.lease, &desired.id).await?)
    }

    async fn scale(
        &self,
        mut record: watch::Receiver<Record>,
        want: watch::Sender<u32>,
        observed: watch::Receiver<Observed>,
        load_of_pool: watch::Receiver<Option<Load>>,
    ) {
        let Record { desired, mut wakes, wanted, .. } = record.borrow().clone();
        let (mut scaler, mut meter) = (Scaler::new(self.scaling, wanted), Meter::default());
        loop {
            let (scaling, asked) = {
                let record = record.borrow_and_update();
                (record.scaling, record.wakes)
            };
            if std::mem::replace(&mut wakes, asked) != asked {
                scaler.wake();
            }
            let is_fixed = matches!(scaling, Scaling { max_replicas: 0 | 1, may_sleep: false });
            let addresses = if is_fixed { Vec::new() } else { observed.borrow().addresses.clone() };
            let load = if desired.is_pool() { *load_of_pool.borrow() } else { meter.read(addresses).await };
            scaler.look(Instant::now(), scaling, load);
            // Waking goes through the database, so a replica that slept during its outage could not be woken.
            let falls_asleep = scaler.wanted == 0 && *want.borrow() > 0;
            if falls_asleep && !matches!(timeout(LOOK_TIMEOUT, self.store.get(&desired.id)).await, Ok(Ok(_))) {
                scaler.wake();
            }
            if *want.borrow() != scaler.wanted {
                let (replicas, depth) = (scaler.wanted, load.map(|load| load.depth));
                trace::resume("scale", &desired.traceparent)
                    .in_scope(|| tracing::info!(deployment = desired.id, replicas, depth, "scaling"));
                want.send_replace(replicas);
            }
            if let Ok(Err(_)) = timeout(LOOK_EVERY, record.changed()).await {
                return;
            }
        }
    }

    /// Writes the observed state to the database whenever the two differ, whichever of them has changed.
    async fn publish(
        &self,
        mut record: watch::Receiver<Record>,
        mut wanted: watch::Receiver<u32>,
        mut observed: watch::Receiver<Observed>,
    ) {
        let id = record.borrow().desired.id.clone();
        // Keep the previous holder's observation until the back end has made its own.
        let mut woken = observed.changed().await;
        while woken.is_ok() {
            let replicas = *wanted.borrow_and_update();
            let seen = observed.borrow_and_update().to_api(replicas);
            let written = self.store.observe(&self.lease, &id, replicas, &seen).await;
            if !written
                .inspect_err(|error| tracing::warn!(deployment = id, %error, "cannot record its replicas yet"))
                .unwrap_or(false)
            {
                sleep(RETRY_AFTER).await;
                continue;
            }
            let is_outdated = |record: &Record| !record.shows(replicas, &seen);
            woken = tokio::select! {
                woken = wanted.changed() => woken,
                woken = observed.changed() => woken,
                woken = async { record.changed().await.and(record.wait_for(is_outdated).await.map(drop)) } => woken,
            };
        }
    }
}

/// Asks the replicas themselves for their load, so that scaling depends on no gateway and no Redis.
#[derive(Default)]
struct Meter {
    addresses: Vec<String>,
    channels: Vec<Channel>,
}

impl Meter {
    /// Returns the total load, or `None` if there are no replicas or any fails to answer.
    async fn read(&mut self, addresses: Vec<String>) -> Option<Load> {
        if addresses != self.addresses {
            self.channels = addresses.iter().map(|address| Channel::new(address).ok()).collect::<Option<_>>()?;
            self.addresses = addresses;
        }
        let calls = self.channels.iter().map(|channel| {
            let mut replica = channel.inference();
            async move { replica.get_replica(client::within(LOOK_TIMEOUT, GetReplicaRequest::default())).await }
        });
        let replies = timeout(LOOK_TIMEOUT, try_join_all(calls)).await.ok()?.ok()?;
        let loads = replies.iter().map(|it| Load { depth: it.get_ref().requests, seen: it.get_ref().requests_seen });
        loads.reduce(|sum, one| Load { depth: sum.depth + one.depth, seen: sum.seen + one.seen })
    }
}
