//! The back end whose replicas are pods: a Deployment and a Service for each deployment, or a Job for one piece of work.
//! A StatefulSet takes the Deployment's place where each replica spans several nodes.
//!
//! Pods outlive the deployer, so the copy that holds a deployment reconciles its objects with the desired state. Any
//! copy deletes orphaned objects, which have no record in the database.

mod manifests;
mod names;
mod objects;
mod pods;
mod sizes;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use gauntlet_bus::Signal;
use gauntlet_proto::v1::DeploymentSpec;
use gauntlet_requests::engine::VllmArgs;
use gauntlet_spine::{credentials, now_millis, trace};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, PodTemplate, Service};
use kube::ResourceExt;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use self::manifests::Manifests;
use self::objects::{Objects, Written};
use self::sizes::Size;
use crate::Config;
use crate::backend::{Backend, Observed, RESTARTS};
use crate::endpoints::Endpoints;
use crate::store::{Desired, Store};

const INTERVAL: Duration = Duration::from_secs(2);
/// A debounce delay: changes come in bursts, and each one wakes every deployment.
const SETTLE: Duration = Duration::from_millis(50);
const PASS_TIMEOUT: Duration = Duration::from_secs(30);
const REAP_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, clap::Args)]
#[group(id = "cluster")]
#[command(next_help_heading = "Kubernetes")]
pub struct Args {
    /// Run replicas as pods, in this pod's namespace or that of KUBECONFIG
    #[arg(long, env = "GAUNTLET_KUBERNETES")]
    pub kubernetes: bool,
    /// The GPU resource that replicas request, such as nvidia.com/gpu [default: replicas run on the CPU]
    #[arg(long, env = "GAUNTLET_GPU_RESOURCE", default_value = "", hide_default_value = true, value_name = "NAME")]
    gpu_resource: String,
    /// The resource that judges and safety scorers request in its place, such as a time-sliced nvidia.com/gpu.shared
    #[arg(
        long,
        env = "GAUNTLET_SCORER_GPU_RESOURCE",
        default_value = "",
        hide_default_value = true,
        value_name = "NAME"
    )]
    scorer_gpu_resource: String,
    /// The GPUs of one node. A replica that asks for more spans several nodes
    #[arg(long, env = "GAUNTLET_GPUS_PER_NODE", default_value = "8", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gpus_per_node: u32,
    /// The node label that gives a GPU's memory in MiB. When empty, any GPU will do
    #[arg(long, env = "GAUNTLET_GPU_MEMORY_LABEL", default_value = "nvidia.com/gpu.memory", value_name = "LABEL")]
    gpu_memory_label: String,
    /// The memory that a pod gets beyond what its weights need
    #[arg(long, env = "GAUNTLET_SPARE_MEMORY_MIB", default_value = "1024", value_name = "MIB")]
    spare_memory_mib: u32,
    /// How long a pod may wait for a node before that counts as a failure
    #[arg(long, env = "GAUNTLET_SCHEDULING_PATIENCE", default_value = "120", value_name = "SECONDS")]
    scheduling_patience: u32,
}

impl Args {
    fn nodes_of(&self, spec: &DeploymentSpec) -> u32 {
        spec.gpu_count().div_ceil(self.gpus_per_node)
    }

    fn gpu_resource_of(&self, desired: &Desired) -> &str {
        if desired.is_scorer() && !self.scorer_gpu_resource.is_empty() {
            &self.scorer_gpu_resource
        } else {
            &self.gpu_resource
        }
    }

    fn check_gpus(&self, spec: &DeploymentSpec) -> Result<(), String> {
        let (gpus, nodes) = (spec.gpu_count(), self.nodes_of(spec));
        match gpus {
            2.. if self.gpu_resource.is_empty() => {
                Err(format!("gpus: it needs {gpus}, and this cluster's replicas have none"))
            }
            _ if !gpus.is_multiple_of(nodes) => Err(format!("gpus: {gpus} cannot be split evenly over {nodes} nodes")),
            _ if nodes > 1 && spec.adapter().is_some() => {
                Err("merge_adapter: a replica that spans nodes cannot load an adapter, so it must be merged".into())
            }
            _ => Ok(()),
        }
    }
}

/// Runs the deployer with replicas as Kubernetes pods.
pub async fn serve(
    args: Args,
    config: Config,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    anyhow::ensure!(
        config.artifacts.has_bucket(),
        "--kubernetes: pods can get their artifacts only from S3: give --artifacts"
    );
    let Some(cluster) = shutdown.run_until_cancelled(Cluster::connect(args, &config)).await else { return Ok(()) };
    crate::serve_on(Arc::new(cluster?), config, listener, shutdown).await
}

struct Cluster {
    args: Args,
    drain_seconds: u32,
    adapter_memory_mib: u32,
    vllm: VllmArgs,
    artifacts: gauntlet_artifacts::Store,
    endpoints: Endpoints,
    changed: Signal,
    templates: Objects,
    pods: Objects,
    deployments: Objects,
    stateful_sets: Objects,
    services: Objects,
    jobs: Objects,
}

/// State that is kept between reconcile passes over one deployment.
#[derive(Default)]
struct Memory {
    size: Option<Size>,
    workload: Written,
    service: Written,
}

impl Cluster {
    async fn connect(args: Args, config: &Config) -> anyhow::Result<Self> {
        let (client, changed) = (kube::Client::try_default().await.context("--kubernetes")?, Signal::default());
        let cluster = Self {
            args,
            drain_seconds: config.args.drain_seconds,
            adapter_memory_mib: config.args.adapter_memory_mib,
            vllm: config.args.vllm.clone(),
            artifacts: config.artifacts.clone(),
            endpoints: Endpoints::new(config)?,
            templates: Objects::watch::<PodTemplate>(&client, "", &changed),
            pods: Objects::watch::<Pod>(&client, names::MANAGED, &changed),
            deployments: Objects::watch::<Deployment>(&client, names::MANAGED, &changed),
            stateful_sets: Objects::watch::<StatefulSet>(&client, names::MANAGED, &changed),
            services: Objects::watch::<Service>(&client, names::MANAGED, &changed),
            jobs: Objects::watch::<Job>(&client, names::MANAGED, &changed),
            changed,
        };
        let kinds = [
            &cluster.templates,
            &cluster.pods,
            &cluster.deployments,
            &cluster.stateful_sets,
            &cluster.services,
            &cluster.jobs,
        ];
        timeout(PASS_TIMEOUT, futures::future::join_all(kinds.map(Objects::listed))).await.map_err(|_| {
            anyhow!("--kubernetes: cannot list the objects in {}: the log says why", client.default_namespace())
        })?;
        Ok(cluster)
    }

    async fn enforce(&self, desired: &Desired, replicas: u32, memory: &mut Memory) -> anyhow::Result<()> {
        let (spec, name) = (&desired.spec, manifests::template_name(&desired.spec));
        let template = self.templates.get(&name).with_context(|| format!("the namespace has no PodTemplate {name}"))?;
        let manifests = Manifests {
            desired,
            args: &self.args,
            size: match memory.size {
                Some(size) => size,
                None => *memory.size.insert(self.size_of(desired).await?),
            },
            host: spec.endpoint.as_ref().map(|endpoint| self.endpoints.allowed_host(endpoint)).transpose()?,
            drain_seconds: self.drain_seconds,
            adapter_memory_mib: self.adapter_memory_mib,
            vllm: &self.vllm,
            has_tls: credentials::has_tls(),
        };
        let template = &template.data["template"];
        if spec.is_job() {
            return self.jobs.create_if_absent(&manifests.job(template)).await.map(drop).map_err(refusal);
        }
        let (kind, workload) = match self.args.nodes_of(spec) {
            1 => (&self.deployments, manifests.deployment(template, replicas)),
            _ => (&self.stateful_sets, manifests.stateful_set(template, replicas)),
        };
        kind.enforce(workload, &mut memory.workload).await.map_err(refusal)?;
        self.services.enforce(manifests.service(), &mut memory.service).await.map_err(refusal)
    }

    async fn size_of(&self, desired @ Desired { spec, .. }: &Desired) -> anyhow::Result<Size> {
        let (spare, mut sizes) = (self.args.spare_memory_mib.into(), Vec::new());
        for key in spec.artifacts().chain(spec.adapter()) {
            let size = self.artifacts.size(&key.parse()?).await?;
            sizes.push(size.with_context(|| format!("the artifact {key} is missing from the store"))?);
        }
        let on_gpu = !self.args.gpu_resource_of(desired).is_empty();
        if let Some(job) = spec.build_job.or(spec.race_job) {
            return Ok(Size::of_sandboxes(job, spare, on_gpu));
        }
        Ok(match (spec.quantize_job, sizes.as_slice()) {
            (Some(job), _) => Size::of_job(job, spare),
            _ if spec.endpoint.is_some() => Size::RELAY,
            (_, [model, others @ ..]) if spec.has_external_engine() => {
                let gpus = [spec.gpu_count(), spec.gpu_count() / self.args.nodes_of(spec)];
                Size::of_external(*model, others.iter().sum(), spare, on_gpu.then_some(gpus))
            }
            _ => Size::of_replica(sizes.iter().sum(), spare, on_gpu),
        })
    }

    fn observe(&self, Desired { id, spec, .. }: &Desired) -> Observed {
        let name = names::name_of(id);
        let pods = self.pods.filter(|pod| pod.labels().get(names::INSTANCE) == Some(&name));
        let overdue = now_millis() / 1000 - i64::from(self.args.scheduling_patience);
        let mut observed =
            pods::observe(&pods, self.deployments.get(&name).as_deref(), overdue, self.args.nodes_of(spec));
        // An endpoint's work is done elsewhere.
        observed.machines.retain(|_| spec.endpoint.is_none());
        observed
    }

    async fn reap(&self, store: &Store) -> anyhow::Result<()> {
        // List objects before records. A record is created before its objects, so a new object never looks orphaned.
        let found = [&self.deployments, &self.stateful_sets, &self.services, &self.jobs]
            .map(|kind| (kind, kind.filter(|_| true)));
        let known: HashSet<_> = store.ids().await?.iter().map(|id| names::name_of(id)).collect();
        for (kind, objects) in found {
            for orphan in objects {
                if !known.contains(&orphan.name_any()) && orphan.metadata.deletion_timestamp.is_none() {
                    tracing::warn!(name = orphan.name_any(), "deleting an object that belongs to no deployment");
                    kind.discard(&orphan).await.map_err(refusal)?;
                }
            }
        }
        Ok(())
    }
}

fn refusal(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("Kubernetes answered: {}", status.message),
        other => anyhow!("cannot reach Kubernetes: {other}"),
    }
}

async fn in_time(pass: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    timeout(PASS_TIMEOUT, pass).await.map_err(|_| anyhow!("Kubernetes or the store of artifacts does not answer"))?
}

#[tonic::async_trait]
impl Backend for Cluster {
    fn replicas_live_on(&self) -> bool {
        true
    }

    fn check(&self, spec: &DeploymentSpec) -> Result<(), Status> {
        self.args.check_gpus(spec).map_err(Status::failed_precondition)?;
        let host = spec.endpoint.as_ref().map(|endpoint| self.endpoints.allowed_host(endpoint));
        host.transpose().map(drop).map_err(|error| Status::failed_precondition(error.0))
    }

    async fn keep_running(&self, desired: &Desired, mut wanted: watch::Receiver<u32>, report: watch::Sender<Observed>) {
        let (mut changes, mut memory, mut before) = (self.changed.listen(), Memory::default(), None::<Observed>);
        while wanted.has_changed().is_ok() {
            let replicas = *wanted.borrow_and_update();
            let enforced = in_time(self.enforce(desired, replicas, &mut memory)).await;
            let mut observed = self.observe(desired);
            if let Err(error) = &enforced {
                (observed.is_failing, observed.last_error) = (true, format!("{error:#}"));
            }
            if before.as_ref() != Some(&observed) {
                (before.map_or(observed.restarts, |it| it.restarts)..observed.restarts)
                    .for_each(|_| RESTARTS.count([]));
                let Observed { addresses, last_error, .. } = &observed;
                trace::resume("observe pods", &desired.traceparent).in_scope(|| {
                    tracing::info!(
                        deployment = desired.id,
                        ready = addresses.len(),
                        last_error,
                        "its pods have changed"
                    );
                });
                before = Some(observed.clone());
                report.send_replace(observed);
            }
            let next = async {
                sleep(if enforced.is_ok() { SETTLE } else { INTERVAL }).await;
                changes.wait(INTERVAL).await;
            };
            tokio::select! {
                _ = wanted.changed() => {}
                () = next => {}
            }
        }
    }

    async fn remove(&self, Desired { id, spec, .. }: &Desired) -> anyhow::Result<()> {
        let (name, patience) = (names::name_of(id), Duration::from_secs(manifests::grace_seconds(self.drain_seconds)));
        let kinds =
            if spec.is_job() { vec![&self.jobs] } else { vec![&self.deployments, &self.stateful_sets, &self.services] };
        let deletions = kinds.into_iter().map(|kind| kind.delete(&name, patience));
        futures::future::try_join_all(Vec::from_iter(deletions)).await.map(drop).map_err(refusal)
    }

    async fn run(&self, store: &Store) {
        loop {
            if let Err(error) = in_time(self.reap(store)).await {
                tracing::warn!("cannot look for orphans: {error:#}");
            }
            sleep(REAP_EVERY).await;
        }
    }
}
