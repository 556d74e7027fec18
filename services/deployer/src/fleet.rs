//! The reconciler: one supervisor for each desired deployment, and none for any other.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gauntlet_bus::Signal;
use gauntlet_proto::v1::{Deployment, DeploymentSpec, ReplicaState};
use gauntlet_spine::metrics::Gauges;
use gauntlet_spine::now_millis;
use sea_orm::DbErr;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::replica::{Launcher, Observed};
use crate::store::{Desired, Store};

const INTERVAL: Duration = Duration::from_secs(2);

static REPLICAS: Gauges<1> = Gauges::new("replicas", "Replicas that should be running", ["state"]);

struct Supervisor {
    spec: DeploymentSpec,
    stop: CancellationToken,
    /// Closes when the supervisor has ended, and its replica with it.
    observed: watch::Receiver<Observed>,
}

pub struct Fleet {
    pub store: Store,
    pub changed: Signal,
    launcher: Arc<Launcher>,
    supervisors: Mutex<HashMap<String, Supervisor>>,
    /// Keeps a pass from acting on a list that a later pass has already seen change.
    one_pass_at_a_time: tokio::sync::Mutex<()>,
    tasks: TaskTracker,
}

impl Fleet {
    pub fn new(store: Store, launcher: Launcher) -> Self {
        Self {
            store,
            changed: Signal::default(),
            launcher: Arc::new(launcher),
            supervisors: Mutex::default(),
            one_pass_at_a_time: tokio::sync::Mutex::default(),
            tasks: TaskTracker::new(),
        }
    }

    /// Reconciles until `shutdown`, then stops every replica.
    pub async fn run(&self, shutdown: &CancellationToken) {
        let mut changes = self.changed.listen();
        let passes = async {
            loop {
                if let Err(error) = self.reconcile().await {
                    tracing::error!(%error, "cannot read the deployments");
                }
                changes.wait(INTERVAL).await;
            }
        };
        shutdown.run_until_cancelled(passes).await;
        self.supervisors().values().for_each(|supervisor| supervisor.stop.cancel());
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn reconcile(&self) -> Result<(), DbErr> {
        let _pass = self.one_pass_at_a_time.lock().await;
        self.store.delete_expired(now_millis()).await?;
        let desired: HashMap<_, _> =
            self.store.list("", None).await?.into_iter().map(|desired| (desired.id.clone(), desired)).collect();
        let mut supervisors = self.supervisors();
        supervisors.retain(|id, supervisor| {
            if desired.get(id).is_none_or(|desired| desired.spec != supervisor.spec) {
                supervisor.stop.cancel();
            }
            supervisor.observed.has_changed().is_ok()
        });
        for (id, desired) in desired {
            supervisors.entry(id).or_insert_with(|| self.supervise(desired));
        }
        for (state, name) in
            [(ReplicaState::Starting, "starting"), (ReplicaState::Ready, "ready"), (ReplicaState::Failing, "failing")]
        {
            REPLICAS.set([name], supervisors.values().filter(|it| it.observed.borrow().state() == state).count());
        }
        Ok(())
    }

    fn supervise(&self, desired: Desired) -> Supervisor {
        let (report, observed) = watch::channel(Observed::default());
        let supervisor = Supervisor { spec: desired.spec.clone(), stop: CancellationToken::new(), observed };
        let (launcher, stop, changed) = (self.launcher.clone(), supervisor.stop.clone(), self.changed.clone());

        let task = async move {
            launcher.keep_running(&desired, report, &stop).await;
            changed.raise();
        };
        self.tasks.spawn(task);
        supervisor
    }

    /// Returns when the deployment's replica has ended.
    pub async fn remove(&self, id: &str) -> Result<(), DbErr> {
        let ending = {
            let _pass = self.one_pass_at_a_time.lock().await;
            self.store.delete(id).await?;
            self.supervisors()
                .get(id)
                .inspect(|supervisor| supervisor.stop.cancel())
                .map(|supervisor| supervisor.observed.clone())
        };
        if let Some(mut observed) = ending {
            while observed.changed().await.is_ok() {}
        }
        Ok(())
    }

    pub fn describe(&self, Desired { id, spec, .. }: Desired) -> Deployment {
        let supervisors = self.supervisors();
        let current = supervisors.get(&id).filter(|supervisor| !supervisor.stop.is_cancelled());
        let observed = current.map(|supervisor| supervisor.observed.borrow().clone()).unwrap_or_default();

        Deployment {
            id,
            spec: Some(spec),
            state: observed.state().into(),
            address: observed.address.unwrap_or_default(),
            process_id: observed.process_id.unwrap_or_default(),
            restarts: observed.restarts,
            last_error: observed.last_error,
        }
    }

    fn supervisors(&self) -> MutexGuard<'_, HashMap<String, Supervisor>> {
        self.supervisors.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
