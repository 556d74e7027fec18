//! What each stage does. Every one is safe to run twice, and to stop halfway.

use std::time::Duration;

use gauntlet_checkpoint::Architecture;
use gauntlet_hub::{Source, is_trained};
use gauntlet_proto::v1::*;
use gauntlet_requests::engine::EngineKind;
use gauntlet_spine::client::{self, Channel, Quantizer, Stress};
use gauntlet_spine::hardware::is_here;
use gauntlet_spine::replicas::{Replicas, START_TIMEOUT};
use gauntlet_spine::streams::Reporter;
use gauntlet_text::Style;
use gauntlet_workflow::{Detail, detail};
use tonic::{Code, Status};

use crate::spec::{chat_settings, reward_profile};
use crate::validate::{self, ChatReport, Report};
use crate::{StageError, Upstreams, siblings};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Stages {
    pub quantizer: Quantizer,
    stress: Stress,
    pub replicas: Replicas,
}

impl Stages {
    pub fn new(upstreams: &Upstreams) -> Self {
        Self {
            quantizer: upstreams.quantizer.quantizer(),
            stress: upstreams.stress.stress(),
            replicas: Replicas::new(upstreams.deployer.deployer()),
        }
    }

    /// Writes what the stage finds into `submission`, and returns its detail.
    pub async fn run(
        &self,
        stage: StageName,
        submission: &mut Submission,
        reporter: &Reporter,
    ) -> Result<Detail, StageError> {
        let spec = submission.spec.clone().unwrap_or_default();
        match stage {
            StageName::Validate => validate(&spec, submission, self.quantizer.clone()).await,
            StageName::Quantize => self.quantize(&spec, submission, reporter).await,
            StageName::Template => template(spec, submission).await,
            StageName::Deploy => self.deploy(&spec, submission, reporter).await,
            StageName::StressCheck => self.stress_check(submission, reporter).await,
            // The pipeline runs the profile and the safety stage itself, to save them as it goes.
            _ => Err(StageError::Platform("the timeline has a stage that this release does not know".into())),
        }
    }

    async fn quantize(
        &self,
        spec: &SubmissionSpec,
        submission: &mut Submission,
        reporter: &Reporter,
    ) -> Result<Detail, StageError> {
        let revision = |info: &Option<ModelInfo>| info.as_ref().map(|info| info.revision.clone()).unwrap_or_default();
        let max_mean_kl = spec.quantization_settings.as_ref().and_then(|settings| settings.max_mean_kl);
        let model = QuantizeRequest {
            model: spec.model.clone(),
            base: spec.base.clone(),
            tokenizer: spec.tokenizer.clone(),
            revision: revision(&submission.model_info),
            quantization: spec.quantization.clone(),
            quantization_settings: spec.quantization_settings.clone(),
            chat_settings: Some(chat_settings(spec)),
            share_base: !spec.merge_adapter(),
            allow_foreign: EngineKind::of(spec).is_external(),
        };
        let reward = QuantizeRequest {
            model: spec.reward_model.clone(),
            revision: revision(&submission.reward_model_info),
            quantization: reward_profile(spec).map(|profile| profile.to_string()).unwrap_or_default(),
            quantization_settings: Some(QuantizationSettings { max_mean_kl, ..QuantizationSettings::default() }),
            ..QuantizeRequest::default()
        };
        let model = self.artifact(submission.artifact.as_ref(), model, reporter).await?;
        let reward =
            self.artifact(submission.reward_artifact.as_ref(), reward, reporter).await.map_err(StageError::from);
        submission.reward_artifact = Some(reward.map_err(|error| error.of("reward model", &spec.reward_model))?);
        let detail = detail([("quantization", model.quantization.clone()), ("reused", model.reused.to_string())]);
        submission.artifact = Some(model);
        Ok(detail)
    }

    /// Reuses the artifact that an earlier attempt `made`, if it is intact, because its source may be gone by now.
    async fn artifact(
        &self,
        made: Option<&Artifact>,
        request: QuantizeRequest,
        reporter: &Reporter,
    ) -> Result<Artifact, Status> {
        match made {
            Some(made) if self.is_intact(made).await? => Ok(Artifact { reused: true, ..made.clone() }),
            _ => client::quantize(&self.quantizer, request, reporter).await,
        }
    }

    async fn is_intact(&self, artifact: &Artifact) -> Result<bool, Status> {
        for key in artifact.keys() {
            if !self.quantizer.clone().check_artifact(CheckArtifactRequest { key: key.clone() }).await?.get_ref().intact
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether every artifact that the submission names is intact.
    pub async fn has_artifacts(&self, submission: &Submission) -> Result<bool, Status> {
        for artifact in submission.artifact.iter().chain(&submission.reward_artifact) {
            if !self.is_intact(artifact).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn deploy(
        &self,
        spec: &SubmissionSpec,
        submission: &mut Submission,
        reporter: &Reporter,
    ) -> Result<Detail, StageError> {
        let is_first_attempt = submission.current_stage().is_none_or(|stage| stage.attempts <= 1);
        // The last attempt may have failed for want of an artifact.
        if !is_first_attempt && matches!(self.has_artifacts(submission).await, Ok(false)) {
            self.quantize(spec, submission, reporter).await?;
        }
        let (model, adapter) = submission.artifact.as_ref().map(Artifact::served_keys).unwrap_or_default();
        let engine = Some(EngineKind::of(spec)).filter(|engine| engine.is_external());
        let spec = DeploymentSpec {
            quantize_job: None,
            build_job: None,
            race_job: None,
            engine: engine.map(|engine| engine.to_string()).unwrap_or_default(),
            gpus: engine.map_or(0, |_| spec.gpus.unwrap_or(1)),
            takes_adapters: engine.is_some() && adapter.is_some(),
            model_artifact: model.into(),
            adapter_artifact: adapter.unwrap_or_default().into(),
            reward_artifact: submission.reward_artifact.as_ref().map(|it| it.key.clone()).unwrap_or_default(),
            pool: siblings::pool(submission).unwrap_or_default(),
            chat_settings: Some(chat_settings(spec)),
            submission_id: submission.id.clone(),
            endpoint: spec.endpoint.clone(),
            endpoint_model: spec.endpoint.as_ref().map(|_| spec.model.clone()).unwrap_or_default(),
        };
        let mut detail = detail([("deployment", submission.id.clone())]);
        // A deployment from before the artifacts were made again may be serving the damaged files.
        let mut started = self.start(submission, &spec, is_first_attempt).await;
        if started.is_err()
            && let Ok(Deployment { no_room_in_pool: true, last_error, .. }) = self.replicas.get(&submission.id).await
        {
            detail.insert("not_shared".into(), last_error);
            started = self.start(submission, &DeploymentSpec { pool: String::new(), ..spec }, false).await;
        }
        let replica =
            started?.inference().get_replica(client::within(CALL_TIMEOUT, GetReplicaRequest::default())).await?;
        submission.hardware = replica.into_inner().hardware;
        Ok(detail)
    }

    /// Deploys `spec`, and connects to a replica. An existing deployment is kept if it is the same, unless `afresh`.
    async fn start(&self, submission: &Submission, spec: &DeploymentSpec, afresh: bool) -> Result<Channel, Status> {
        let (id, mut deployer) = (&submission.id, self.replicas.deployer());
        if self.replicas.get(id).await.is_ok_and(|earlier| afresh || earlier.spec.as_ref() != Some(spec)) {
            deployer.delete_deployment(DeleteDeploymentRequest { id: id.clone() }).await?;
        }
        let request = CreateDeploymentRequest { id: id.clone(), spec: Some(spec.clone()), lifetime_seconds: 0 };
        deployer.create_deployment(client::within(CALL_TIMEOUT, request)).await?;
        self.scale(submission).await?;
        self.replicas.ready(id, START_TIMEOUT).await
    }

    pub async fn scale(&self, submission: &Submission) -> Result<(), Status> {
        let request = ScaleDeploymentRequest { id: submission.id.clone(), scaling: Some(scaling(submission)) };
        self.replicas.deployer().scale_deployment(client::within(CALL_TIMEOUT, request)).await.map(drop)
    }

    async fn stress_check(&self, submission: &mut Submission, reporter: &Reporter) -> Result<Detail, StageError> {
        let events = self.stress.clone().run_check(RunCheckRequest { deployment_id: submission.id.clone() }).await?;
        let check = match reporter.follow(events).await {
            Err(lost) if lost.code() == Code::Unavailable && !client::is_from_transport(&lost) => {
                return Err(self.replicas.explain(&submission.id, lost.message()).await.into());
            }
            check => submission.stress_check.insert(check?),
        };
        if submission.spec.as_ref().is_some_and(|spec| spec.endpoint.is_some()) {
            submission.warnings = self.relay_warnings(&submission.id).await?;
        }
        Ok(detail([
            ("requests", check.seconds.len().to_string()),
            ("mean_seconds", format!("{:.2}", check.mean_seconds)),
        ]))
    }

    /// How an endpoint's relay has had to change its requests so far.
    pub async fn relay_warnings(&self, id: &str) -> Result<Vec<String>, Status> {
        let mut relay = self.replicas.ready(id, START_TIMEOUT).await?.inference();
        Ok(relay.get_replica(client::within(CALL_TIMEOUT, GetReplicaRequest::default())).await?.into_inner().warnings)
    }

    pub async fn is_profiled_in_place(&self, submission: &Submission) -> Result<bool, Status> {
        let (own, all) =
            (self.replicas.get(&submission.id).await?, client::deployments(&self.replicas.deployer()).await?);
        Ok(crate::profiling::is_in_place(submission, &own, &all))
    }

    /// Whether a submission's replicas run on this process's machine. In doubt, they are taken to.
    pub async fn runs_here(&self, id: &str) -> bool {
        self.replicas.get(id).await.ok().is_none_or(|deployment| is_here(&deployment))
    }

    pub async fn latency_profile(
        &self,
        submission: &Submission,
        reporter: &Reporter,
    ) -> Result<LatencyProfile, Status> {
        let request = RunProfileRequest {
            deployment_id: submission.id.clone(),
            budget_seconds: submission.spec.as_ref().and_then(|spec| spec.latency_budget_seconds),
            in_place: self.is_profiled_in_place(submission).await?,
        };
        reporter.follow(self.stress.clone().run_profile(request).await?).await
    }
}

pub fn scaling(submission: &Submission) -> Scaling {
    let of = |spec: &SubmissionSpec| Scaling {
        max_replicas: spec.max_replicas(),
        may_sleep: spec.scale_to_zero.unwrap_or(true),
    };
    submission.spec.as_ref().map(of).unwrap_or_default()
}

fn as_chat_model(report: Option<ChatReport>, architecture: Option<&Architecture>) -> Result<ChatReport, StageError> {
    report.ok_or_else(|| StageError::Submission(validate::why_it_cannot_chat(architecture).into()))
}

async fn validate(
    spec: &SubmissionSpec,
    submission: &mut Submission,
    mut quantizer: Quantizer,
) -> Result<Detail, StageError> {
    let Report { info, warnings, profile, chat, architecture, .. } = validate::check(spec, None).await?;
    as_chat_model(chat, architecture.as_ref())?;
    let reward = async {
        let name = spec.reward_model.clone();
        let source = match is_trained(&name) {
            true => Source::Trained(
                quantizer.get_trained_head(GetTrainedHeadRequest { name }).await?.into_inner().file.into(),
            ),
            false => Source::parse(&name)?,
        };
        validate::check_reward_source(source, reward_profile(spec)).await
    };
    submission.reward_model_info = Some(reward.await.map_err(|error| error.of("reward model", &spec.reward_model))?);
    submission.spec = Some(SubmissionSpec { quantization: profile.to_string(), ..spec.clone() });
    submission.warnings = warnings;
    let info = submission.model_info.insert(info);
    Ok(detail([("architecture", info.architecture.clone()), ("revision", info.revision.clone())]))
}

/// Writes every default into the spec, so that the submission behaves the same under later defaults.
async fn template(spec: SubmissionSpec, submission: &mut Submission) -> Result<Detail, StageError> {
    let pinned = submission.model_info.as_ref().map(|info| info.revision.as_str());
    let model = SubmissionSpec { quantization_settings: None, ..spec.clone() };
    let Report { chat, architecture, .. } = validate::check(&model, pinned).await?;
    let ChatReport { settings, sample, .. } = as_chat_model(chat, architecture.as_ref())?;
    let ChatSettings { generation_params, formatter } = settings.to_api();
    let style = match (&settings.style, &spec.formatter) {
        (Style::ChatTemplate, _) => "the model's chat template",
        (Style::Formatter(_), Some(_)) => "the submission's formatter",
        (Style::Formatter(_), None) => "the default formatter",
    };
    submission.spec = Some(SubmissionSpec { generation_params, formatter, ..spec });
    Ok(detail([("style", style.into()), ("sample_input", sample)]))
}
