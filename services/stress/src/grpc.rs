use gauntlet_proto::v1::run_stress_request::Target;
use gauntlet_proto::v1::stress_service_server::StressService;
use gauntlet_proto::v1::*;
use gauntlet_spine::streams::{ResponseStream, with_progress};
use tokio::sync::mpsc;
use tonic::{Code, Request, Response, Status};

use crate::{Address, MAX_RUNS, REPORT_FORMAT, Run, Stress, Watcher, compare, plan, probe};

#[tonic::async_trait]
impl StressService for Stress {
    type RunCheckStream = ResponseStream<RunCheckResponse>;
    type RunProfileStream = ResponseStream<RunProfileResponse>;
    type RunStressStream = ResponseStream<RunStressResponse>;

    async fn run_check(&self, request: Request<RunCheckRequest>) -> Result<Response<Self::RunCheckStream>, Status> {
        let (stress, id) = (self.clone(), request.into_inner().deployment_id);
        Ok(Response::new(with_progress(async move |reporter| stress.check(&id, &reporter).await)))
    }

    async fn run_profile(
        &self,
        request: Request<RunProfileRequest>,
    ) -> Result<Response<Self::RunProfileStream>, Status> {
        let (stress, RunProfileRequest { deployment_id, budget_seconds, in_place }) =
            (self.clone(), request.into_inner());
        let budget = gauntlet_requests::latency_budget("budget_seconds", budget_seconds)?;
        Ok(Response::new(with_progress(async move |reporter| {
            stress.profile(&deployment_id, budget, in_place, &reporter).await
        })))
    }

    async fn compare_reports(&self, request: Request<CompareReportsRequest>) -> Result<Response<Comparison>, Status> {
        let CompareReportsRequest { before, after, tolerance_percent } = request.into_inner();
        let (before, after) =
            before.zip(after).ok_or_else(|| Status::invalid_argument("before and after: both reports are required"))?;
        let percent = tolerance_percent.unwrap_or(compare::DEFAULT_TOLERANCE_PERCENT);
        Ok(Response::new(compare::compare(&before, &after, compare::tolerance("tolerance_percent", percent)?)?))
    }

    async fn run_stress(&self, request: Request<RunStressRequest>) -> Result<Response<Self::RunStressStream>, Status> {
        let RunStressRequest { target, plan } = request.into_inner();
        let target = target.ok_or_else(|| Status::invalid_argument("target: give a deployment_id or a url"))?;
        let permit = self.runs.clone().try_acquire_owned();
        let permit = permit.map_err(|_| Status::resource_exhausted(format!("{MAX_RUNS} stress runs are under way")))?;

        let (stress, (finished, mut levels)) = (self.clone(), mpsc::channel(plan::MAX_LEVELS));
        let mut events = with_progress(async move |reporter| {
            let _permit = permit;
            let on_level = Box::new(move |level: &StressLevel| drop(finished.try_send(level.clone())));
            stress.run(target, plan.unwrap_or_default(), Watcher { reporter, on_level }).await
        });
        Ok(Response::new(Box::pin(async_stream::stream! {
            while let Some(event) = futures::StreamExt::next(&mut events).await {
                while let Ok(level) = levels.try_recv() {
                    yield Ok(RunStressResponse { event: Some(run_stress_response::Event::Level(level)) });
                }
                yield event;
            }
        })))
    }
}

impl Stress {
    async fn run(&self, target: Target, plan: StressPlan, watcher: Watcher) -> Result<StressReport, Status> {
        let mut run = match target {
            Target::Url(url) => Run::at(&self.allowed(&url)?, plan, None, watcher).await?,
            Target::DeploymentId(id) => match self.target(&id).await {
                Ok(replica) => Run::new(id, replica, plan, watcher).await?,
                Err(status) if status.code() == Code::Aborted && plan.kind() == RunKind::Probe => {
                    let setup = Some(StressSetup { target: id, plan: Some(plan), ..StressSetup::default() });
                    let probe =
                        Some(probe::from_log(vec![status.message().into()], "the replica keeps failing to start"));
                    return Ok(StressReport { format_version: REPORT_FORMAT, setup, probe, ..StressReport::default() });
                }
                Err(status) => return Err(status),
            },
        };
        run.execute().await?;
        Ok(run.into_report())
    }

    /// Accepts only URLs on `--stress-hosts`. Otherwise a caller could put load on any server that the platform can
    /// reach.
    fn allowed(&self, url: &str) -> Result<Address, Status> {
        let address = url.parse::<Address>()?;
        let host = address.authority();
        if !self.config.stress_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(&host)) {
            return Err(Status::permission_denied(format!("url: {host} is not one of this platform's --stress-hosts")));
        }
        Ok(address)
    }
}
