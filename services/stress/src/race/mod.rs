//! Races engines' images against their baseline. [`phases`] has the order of events.

mod client;
mod duel;
mod engine;
mod inputs;
mod likelihood;
mod phases;
mod probes;
mod rules;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gauntlet_image::Images;
use gauntlet_proto::v1::race_service_server::RaceService;
use gauntlet_proto::v1::*;
use gauntlet_spine::client::Channel;
use gauntlet_spine::replicas::Replicas;
use gauntlet_spine::streams::{Reporter, ResponseStream, with_progress};
use tokio::sync::Mutex;
use tonic::{Request, Response, Status};

use self::engine::{Engine, Failure};
use self::inputs::RaceInputs;
use self::phases::{Entrant, Phases};
use crate::machine;

/// Where races are held.
#[derive(Clone)]
pub enum Racer {
    Here(Images),
    /// In Kubernetes Jobs, which this deployer makes.
    Jobs(Channel),
}

#[derive(Clone)]
pub struct Races {
    racer: Racer,
    quiet_wait: Duration,
    one_at_a_time: Arc<Mutex<()>>,
}

#[tonic::async_trait]
impl RaceService for Races {
    type RunRaceStream = ResponseStream<RunRaceResponse>;

    async fn run_race(&self, request: Request<RunRaceRequest>) -> Result<Response<Self::RunRaceStream>, Status> {
        let (races, request) = (self.clone(), request.into_inner());
        Ok(Response::new(with_progress(async move |reporter| match &races.racer {
            Racer::Jobs(deployer) => in_a_job(deployer, request, &reporter).await,
            Racer::Here(images) => {
                gauntlet_sandbox::check().await.map_err(Status::failed_precondition)?;
                races.run(images, request, &reporter).await.map_err(|error| Status::unavailable(format!("{error:#}")))
            }
        })))
    }
}

async fn in_a_job(deployer: &Channel, request: RunRaceRequest, reporter: &Reporter) -> Result<Race, Status> {
    let engine = request.campaign.as_ref().and_then(|spec| spec.engine.as_ref());
    let (caps, needs_gpu) = (engine.and_then(|it| it.caps).unwrap_or_default(), engine.is_some_and(|it| it.gpus));
    let job = SandboxJob {
        // Two engines are started together, except on a GPU.
        memory_mib: u64::from(caps.memory_mib()) * if needs_gpu { 1 } else { 2 },
        // An image is on disk both packed and unpacked.
        disk_mib: u64::from(caps.disk_mib()) * 2,
        needs_gpu,
    };
    let spec = DeploymentSpec { race_job: Some(job), ..DeploymentSpec::default() };
    let call = async |pod: Channel| reporter.follow(pod.races().run_race(request).await?).await;
    Replicas::new(deployer.deployer()).in_a_job("race", spec, reporter, call).await
}

impl Races {
    pub fn new(racer: Racer, quiet_wait: Duration) -> Self {
        Self { racer, quiet_wait, one_at_a_time: Arc::default() }
    }

    async fn run(&self, images: &Images, request: RunRaceRequest, reporter: &Reporter) -> anyhow::Result<Race> {
        let say = |activity: &str| reporter.report(Progress::items(activity, 0, 0));
        let RunRaceRequest { campaign, baseline, entries, seed, leader_id, challenger_ids } = request;
        say("waiting for another race");
        let _alone = self.one_at_a_time.lock().await;
        say("unpacking the images");
        let inputs = Arc::new(RaceInputs::prepare(campaign.unwrap_or_default(), seed).await?);
        let mut roots = images.roots(&inputs.spec.name)?;
        let baseline =
            Engine { inputs: inputs.clone(), root: roots.unpack(&baseline.unwrap_or_default().digest).await? };
        let (mut ids, mut entrants) = (challenger_ids, Vec::new());
        ids.splice(..0, (!leader_id.is_empty()).then(|| leader_id.clone()));
        for id in ids {
            let image = entries.get(&id).with_context(|| format!("entries: there is no image for {id}"))?;
            entrants
                .push(Entrant::new(id, Engine { inputs: inputs.clone(), root: roots.unpack(&image.digest).await? }));
        }
        say("waiting for the machine to be quiet");
        machine::wait_for_quiet(self.quiet_wait).await;

        let race = match Phases::new(baseline, entrants, reporter).run(&leader_id, !self.quiet_wait.is_zero()).await {
            Ok(race) => race,
            Err(Failure::Engine(cause)) => Race { void: format!("the baseline failed: {cause}"), ..Race::default() },
            Err(Failure::Platform(error)) => return Err(error),
        };
        Ok(Race { machine: machine::describe(), ..race })
    }
}
