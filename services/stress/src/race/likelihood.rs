//! Has the baseline score what engines wrote, token by token.

use std::collections::HashMap;
use std::sync::Arc;

use gauntlet_image::MODEL;
use gauntlet_spine::openai::COMPLETIONS;
use gauntlet_stats::outputs::MISS_GAP;
use serde_json::{Value, json};

use super::client::{EngineClient, JsonResponse, Reply};

#[derive(Clone)]
pub struct Likelihood {
    /// The log-probability of each token of a reply.
    pub logprobs: Vec<f64>,
    /// The share of those tokens where the baseline clearly prefers another.
    pub miss_share: f64,
}

/// Engines mostly write the same text, which is scored only once.
#[derive(Default)]
pub struct Likelihoods(HashMap<(Arc<str>, String), Likelihood>);

impl Likelihoods {
    pub async fn of(&mut self, baseline: &EngineClient, replies: &[Reply]) -> Result<Vec<Likelihood>, String> {
        let mut all = Vec::new();
        for reply in replies {
            let key = (reply.prompt.clone(), reply.text.clone());
            let likelihood = match self.0.get(&key) {
                Some(known) => known.clone(),
                None => score(baseline, reply).await?,
            };
            all.push(self.0.entry(key).or_insert(likelihood).clone());
        }
        Ok(all)
    }
}

async fn score(baseline: &EngineClient, reply: &Reply) -> Result<Likelihood, String> {
    let whole = format!("{}{}", reply.prompt, reply.text);
    let count = |text| baseline.inputs.tokenizer.encode(text).map(|it| it.len()).map_err(|error| error.to_string());
    let written = count(&whole)?.saturating_sub(count(&reply.prompt)?);
    let request = json!({"model": MODEL, "prompt": whole, "max_tokens": 0, "echo": true, "logprobs": 1});
    let JsonResponse { status, body } = baseline.ask(COMPLETIONS, request.to_string()).await?;
    let last = |field: &str| {
        let all = body["choices"][0]["logprobs"][field].as_array();
        let missing = || format!("it gave no {field} for an echoed prompt: HTTP {status}, {:.200}", body.to_string());
        all.map(|all| all.iter().rev().take(written)).ok_or_else(missing)
    };
    let best = |top: &Value| top.as_object()?.values().filter_map(Value::as_f64).reduce(f64::max);
    let tokens = last("token_logprobs")?.zip(last("top_logprobs")?);
    let tokens = Vec::from_iter(tokens.filter_map(|(own, top)| own.as_f64().zip(best(top))));
    let misses = tokens.iter().filter(|(own, best)| best - own > MISS_GAP).count();
    Ok(Likelihood {
        miss_share: misses as f64 / tokens.len().max(1) as f64,
        logprobs: tokens.into_iter().map(|(own, _)| own).collect(),
    })
}
