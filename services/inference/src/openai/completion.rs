//! `POST /v1/completions`. OpenAI's defaults apply, not the replica's.

use async_stream::try_stream;
use axum::response::Response;
use gauntlet_chat::Settings;
use gauntlet_engine::{Event, GenerateRequest};
use gauntlet_proto::v1::{ChatSettings, GenerationParams};
use serde::Deserialize;
use serde_json::json;

use super::body::{Common, Fields, check_scores, in_openai_terms};
use super::choices::Writer;
use super::response::{Part, respond};
use crate::error::Error;
use crate::replica::{Replica, generate_request};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one text, or one list of token ids")]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    BatchOfOne([Box<Prompt>; 1]),
}

pub async fn complete(replica: &Replica, body: &[u8]) -> Result<Response, Error> {
    let ticket = replica.engine.admit()?;
    let mut body = Fields::parse(body)?;
    let (common, mut prompt) = (Common::take(&mut body)?, body.require("prompt")?);
    let (echo, logprobs) = (body.flag("echo")?, body.alternatives("logprobs")?);
    let max_tokens = body.take::<u32>("max_tokens")?.unwrap_or(16) as usize;
    if max_tokens == 0 && !echo {
        return Err(body.invalid("max_tokens", "must be at least 1, unless echo is set"));
    }
    body.allow("best_of", &json!(common.n));
    body.allow("suffix", &json!(""));
    body.finish()?;

    let top_k = common.params.top_k.or(Some(0));
    let params = GenerationParams { top_k, best_of: Some(common.n as i32), ..common.params.clone() };
    let settings = Settings::resolve(&ChatSettings { generation_params: Some(params), formatter: None }, true);
    let settings = settings.map_err(|error| in_openai_terms(error.into()))?;
    let (text, tokens) = loop {
        match prompt {
            Prompt::Text(text) => break (Some(text.clone()), replica.encode(text).await?),
            Prompt::Tokens(tokens) => break (None, tokens),
            Prompt::BatchOfOne([only]) => prompt = *only,
        }
    };
    let job = GenerateRequest {
        max_tokens,
        ignore_eos: common.ignore_eos,
        logprobs,
        score_from: (echo && logprobs.is_some()).then_some(1),
        ..generate_request(tokens, &settings, common.seed)
    };
    check_scores(&job)?;

    let mut writer = Writer::new(replica.tokenizer()?, common.tokens_as_ids, echo.then_some(text), &job);
    let mut generation = replica.engine.generate(&ticket, job)?;
    let parts = try_stream! {
        let (usage, last) = loop {
            let event = generation.next().await?;
            if let Event::Done(usage) = event {
                break (usage, writer.pieces(event)?);
            }
            for piece in writer.pieces(event)? {
                yield Part::Piece(piece);
            }
        };
        let timing = ticket.close();
        for piece in last {
            yield Part::Piece(piece);
        }
        yield Part::End(usage, timing);
    };
    respond(&common, Box::pin(parts)).await
}
