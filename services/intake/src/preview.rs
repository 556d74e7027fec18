//! What a submission would come to, for a form that is being filled in.

use std::sync::Arc;

use gauntlet_chat::conversations;
use gauntlet_proto::v1::{ChatRequest, SubmissionPreview, SubmissionSpec};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::{StageError, spec, validate};

/// Each loads a tokenizer, and may start a process.
const MAX_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Previews(Arc<Semaphore>);

impl Default for Previews {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_AT_ONCE)))
    }
}

impl Previews {
    pub async fn make(&self, spec: SubmissionSpec, chat: Option<ChatRequest>) -> Result<SubmissionPreview, Status> {
        let spec = spec::complete(spec)?;
        if spec.endpoint.is_some() {
            return Err(Status::failed_precondition(
                "an endpoint makes its model's input itself, so it has no preview",
            ));
        }
        chat.clone().map(conversations::from_request).transpose()?;
        let busy = |_| Status::resource_exhausted(format!("{MAX_AT_ONCE} previews are under way: try again"));
        let place = self.0.clone().try_acquire_owned().map_err(busy)?;
        // A rendering cannot be stopped, so it keeps its place though its caller leaves.
        let checking = tokio::spawn(async move { (validate::check_on(&spec, None, chat).await, place).0 });
        let report = checking.await.unwrap_or_else(|error| Err(error.into())).map_err(refusal)?;
        let chat = report.chat.ok_or_else(|| Status::invalid_argument("model: it is a classifier, and cannot chat"))?;
        Ok(SubmissionPreview {
            model_input: chat.sample,
            input_tokens: chat.sample_tokens,
            chat_settings: Some(chat.settings.to_api()),
            model_info: Some(report.info),
            warnings: report.warnings,
        })
    }
}

/// A cause that names no other field is the model's.
fn refusal(error: StageError) -> Status {
    let names_a_field = |cause: &str| {
        ["max_input_tokens: ", "quantization: ", "formatter.", "the conversation "]
            .iter()
            .any(|it| cause.starts_with(it))
    };
    match error {
        StageError::Submission(cause) if names_a_field(&cause) => Status::invalid_argument(cause),
        StageError::Submission(cause) => Status::invalid_argument(format!("model: {cause}")),
        StageError::Platform(cause) => Status::unavailable(cause),
    }
}
