//! The tenants of a pool's replica, which the deployer adds and removes while it runs.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gauntlet_proto::v1::tenant_service_server::TenantService;
use gauntlet_proto::v1::{ChatSettings, SetTenantsRequest, SetTenantsResponse, Tenant, TenantState, TenantStatus};
use gauntlet_spine::deployment_id::not_here;
use gauntlet_spine::trace;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use crate::adapters::{Adapters, NoRoom};
use crate::replica::Replica;

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// The result of the latest attempt to load a tenant, or `None` during the first.
type Outcome = Option<anyhow::Result<Arc<Replica>>>;

pub struct Pool {
    id: String,
    loader: Arc<Loader>,
    members: Mutex<Members>,
}

struct Loader {
    base: Arc<Replica>,
    adapters: Adapters,
}

#[derive(Default)]
struct Members {
    current: BTreeMap<String, Member>,
    /// Former tenants that still have open requests.
    draining: Vec<(String, Arc<Replica>)>,
}

struct Member {
    tenant: Tenant,
    outcome: watch::Receiver<Outcome>,
    _loading: AbortOnDropHandle<()>,
}

impl Pool {
    pub fn new(id: String, base: Arc<Replica>, adapters: Adapters) -> Self {
        Self { id, loader: Arc::new(Loader { base, adapters }), members: Mutex::default() }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Replica>> {
        self.members().current.get(id)?.replica()
    }

    /// The tenants that are ready.
    pub fn all(&self) -> Vec<(String, Arc<Replica>)> {
        self.members().current.iter().filter_map(|(id, member)| Some((id.clone(), member.replica()?))).collect()
    }

    fn members(&self) -> MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit(&self, tenant: Tenant) -> Member {
        let ((report, outcome), loader, wanted) = (watch::channel(None), self.loader.clone(), tenant.clone());
        let load = async move {
            loop {
                match loader.load(&wanted).await {
                    Ok(replica) => {
                        tracing::info!(deployment = wanted.id, "serving a tenant");
                        return drop(report.send_replace(Some(Ok(Arc::new(replica)))));
                    }
                    Err(error) => {
                        tracing::warn!(deployment = wanted.id, "cannot serve a tenant: {error:#}");
                        report.send_replace(Some(Err(error)));
                    }
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
        };
        let loading = tokio::spawn(load.instrument(trace::resume("load tenant", &tenant.traceparent)));
        Member { tenant, outcome, _loading: AbortOnDropHandle::new(loading) }
    }
}

impl Loader {
    async fn load(&self, Tenant { chat_settings, adapter_artifact, .. }: &Tenant) -> anyhow::Result<Replica> {
        let mut replica = self.base.for_tenant(chat_settings.clone(), None);
        let (settings, context) = (replica.settings(ChatSettings::default())?, replica.engine.context());
        let input = settings.max_input_tokens.min(context);
        let output = settings.reserved_output_tokens().min(context);
        if !replica.engine.has_room_for(input, settings.best_of, output) {
            return Err(NoRoom("a full-length chat does not fit the shared KV cache".into()).into());
        }
        if !adapter_artifact.is_empty() {
            let adapter = self.adapters.load_artifact(&self.base.engine, adapter_artifact).await?;
            replica = self.base.for_tenant(chat_settings.clone(), Some(adapter));
        }
        Ok(replica)
    }
}

impl Member {
    fn replica(&self) -> Option<Arc<Replica>> {
        self.outcome.borrow().as_ref()?.as_ref().ok().cloned()
    }

    fn status(&self) -> TenantStatus {
        let (id, outcome) = (&self.tenant.id, self.outcome.borrow());
        let (state, error) = match &*outcome {
            Some(Ok(replica)) => return status_of(id, replica, TenantState::Ready),
            Some(Err(error)) if error.is::<NoRoom>() => (TenantState::NoRoom, format!("{error:#}")),
            Some(Err(error)) => (TenantState::Failed, format!("{error:#}")),
            None => (TenantState::Loading, String::new()),
        };
        TenantStatus { id: id.clone(), state: state.into(), error, ..TenantStatus::default() }
    }
}

fn status_of(id: &str, Replica { engine, .. }: &Replica, state: TenantState) -> TenantStatus {
    let (requests, requests_seen) = (engine.load().requests as u32, engine.requests_seen());
    TenantStatus { id: id.into(), state: state.into(), error: String::new(), requests, requests_seen }
}

#[tonic::async_trait]
impl TenantService for Pool {
    async fn set_tenants(&self, request: Request<SetTenantsRequest>) -> Result<Response<SetTenantsResponse>, Status> {
        let SetTenantsRequest { pool_id, tenants } = request.into_inner();
        if pool_id != self.id {
            return Err(not_here());
        }
        let wanted = HashMap::<_, _>::from_iter(tenants.into_iter().map(|tenant| (tenant.id.clone(), tenant)));
        let mut members = self.members();
        let Members { current, draining } = &mut *members;
        let gone = current.extract_if(.., |id, member| wanted.get(id) != Some(&member.tenant));
        draining.extend(gone.filter_map(|(id, member)| Some((id, member.replica()?))));
        draining.retain(|(_, replica)| replica.engine.load().requests > 0);
        for (id, tenant) in wanted {
            current.entry(id).or_insert_with(|| self.admit(tenant));
        }
        let draining = draining.iter().map(|(id, replica)| status_of(id, replica, TenantState::Draining));
        Ok(Response::new(SetTenantsResponse {
            tenants: current.values().map(Member::status).chain(draining).collect(),
        }))
    }
}
