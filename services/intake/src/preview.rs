//! Previews a submission's defaults, errors and model input, for a form that is being filled in.

use std::sync::Arc;

use gauntlet_hub::DEFAULT_REWARD_MODEL;
use gauntlet_proto::fields;
use gauntlet_proto::v1::{ChatRequest, SubmissionPreview, SubmissionSpec};
use gauntlet_requests::{Invalid, Problems, conversations};
use tokio::sync::Semaphore;
use tonic::{Code, Status};

use crate::{StageError, spec, validate};

/// Previews are limited because each loads a tokenizer, and may start a process.
const MAX_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Previews(Arc<Semaphore>);

impl Default for Previews {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_AT_ONCE)))
    }
}

impl Previews {
    /// Reports every field that is at fault, so the model is looked at even when other fields are wrong.
    pub async fn make(&self, spec: SubmissionSpec, chat: Option<ChatRequest>) -> Result<SubmissionPreview, Status> {
        let mut problems = Problems::default();
        let spec = spec::complete(spec.clone()).or_else(|invalid| {
            let rest = without(spec, &invalid);
            problems.add(invalid.0);
            spec::complete(rest)
        });
        let chat = chat.filter(|chat| problems.keep(conversations::from_request(chat.clone())).is_some());
        match spec {
            Ok(spec) => unless(problems, self.of_valid(spec, chat).await),
            Err(invalid) => Err(problems.finish().err().unwrap_or(invalid).into()),
        }
    }

    async fn of_valid(&self, spec: SubmissionSpec, chat: Option<ChatRequest>) -> Result<SubmissionPreview, Status> {
        if spec.endpoint.is_some() {
            return Err(Status::failed_precondition(
                "an endpoint makes its model's input itself, so it has no preview",
            ));
        }
        let busy = |_| Status::resource_exhausted(format!("{MAX_AT_ONCE} previews are under way: try again"));
        let place = self.0.clone().try_acquire_owned().map_err(busy)?;
        // A rendering cannot be stopped, so it keeps its permit even if its caller disconnects.
        let checking = tokio::spawn(async move { (check_models(&spec, chat).await, place).0 });
        checking.await.unwrap_or_else(|error| Err(refusal(validate::panicked(error))))
    }
}

/// Leaves out the fields that `invalid` names. A parameter is named without the message that holds it.
fn without(mut spec: SubmissionSpec, invalid: &Invalid) -> SubmissionSpec {
    for field in invalid.fields() {
        for parent in ["", "generation_params.", "quantization_settings."] {
            fields::clear(&mut spec, &format!("{parent}{field}"));
        }
    }
    spec
}

async fn check_models(spec: &SubmissionSpec, chat: Option<ChatRequest>) -> Result<SubmissionPreview, Status> {
    let mut problems = Problems::default();
    // A reward model that merely cannot be reached is left to the pipeline, which retries. So is one that only the
    // quantizer has.
    if spec.reward_model != DEFAULT_REWARD_MODEL
        && !gauntlet_hub::is_trained(&spec.reward_model)
        && let Err(StageError::Submission(cause)) =
            validate::check_reward_model(&spec.reward_model, spec::reward_profile(spec)).await
    {
        problems.add(format!("reward_model: {cause}"));
    }
    unless(problems, check_model(spec, chat).await)
}

/// Returns the preview only if there are no `problems`. Otherwise it reports them together with the preview's errors.
fn unless(mut problems: Problems, made: Result<SubmissionPreview, Status>) -> Result<SubmissionPreview, Status> {
    if let Some(status) = made.as_ref().err().filter(|status| status.code() == Code::InvalidArgument) {
        problems.add(status.message());
    }
    problems.finish()?;
    made
}

async fn check_model(spec: &SubmissionSpec, chat: Option<ChatRequest>) -> Result<SubmissionPreview, Status> {
    let has_input_limit = spec.generation_params.as_ref().is_some_and(|params| params.max_input_tokens.is_some());
    let report = validate::check_on(spec, None, chat).await.map_err(|error| match error {
        // An absent limit on input is whatever the output leaves of the context.
        StageError::Submission(cause) if !has_input_limit && cause.starts_with("max_input_tokens: ") => {
            Status::invalid_argument(format!("max_output_tokens: it leaves too little of the context ({cause})"))
        }
        other => refusal(other),
    })?;
    let cannot_chat = || format!("model: {}", validate::why_it_cannot_chat(report.architecture.as_ref()));
    let chat = report.chat.ok_or_else(|| Status::invalid_argument(cannot_chat()))?;
    Ok(SubmissionPreview {
        model_input: chat.sample,
        input_tokens: chat.sample_tokens,
        chat_settings: Some(chat.settings.to_api()),
        model_info: Some(report.info),
        warnings: report.warnings,
    })
}

/// An error that names no other field is reported under `model`.
fn refusal(error: StageError) -> Status {
    let names_a_field = |cause: &str| {
        ["max_input_tokens: ", "max_output_tokens: ", "quantization: ", "formatter.", "the conversation "]
            .iter()
            .any(|it| cause.starts_with(it))
    };
    match error {
        StageError::Submission(cause) if names_a_field(&cause) => Status::invalid_argument(cause),
        StageError::Submission(cause) => Status::invalid_argument(format!("model: {cause}")),
        StageError::Platform(cause) => Status::unavailable(cause),
    }
}
