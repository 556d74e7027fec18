//! vLLM: its flags, and its extensions of OpenAI's API for token ids.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Context;
use async_stream::try_stream;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use gauntlet_checkpoint::AdapterWeights;
use gauntlet_engine::external::{ExternalModel, Prompt, Sampled, Sampling};
use gauntlet_engine::{AdapterId, Error, SamplingParams, TokenScore};
use gauntlet_requests::engine::VllmArgs;
use gauntlet_spine::openai::{CHAT_COMPLETIONS, COMPLETIONS, MODELS};
use serde::Deserialize;
use serde_json::{Value, json};

use super::plan::{ExternalEngine, Memory, Nodes, Plan, Serving};
use super::process::{Launch, Workspace};
use super::socket::{Socket, malformed};

/// The model's name within vLLM.
const BASE: &str = "base";
/// vLLM scores at most this many chosen tokens in one request.
const MAX_SCORED_TOKENS: usize = 128;
/// vLLM refuses more stopping words than this.
const MAX_STOPPING_WORDS: usize = 4;
/// A token that marks a family's calls of tools, and the parser that reads them. Most others write them as Hermes does.
const TOOL_PARSERS: [(&str, &str); 3] =
    [("<|python_tag|>", "llama3_json"), ("[TOOL_CALLS]", "mistral"), ("<|tool_call|>", "granite")];

pub struct Vllm {
    args: VllmArgs,
    socket: Socket,
    adapters: PathBuf,
}

impl Vllm {
    pub fn new(args: VllmArgs, workspace: &Workspace) -> anyhow::Result<Self> {
        Ok(Self { args, socket: Socket::new(workspace.socket())?, adapters: workspace.path().join("adapters") })
    }
}

fn name_of(adapter: Option<AdapterId>) -> String {
    adapter.map_or(BASE.into(), |id| format!("adapter-{id}"))
}

fn tool_parser(Plan { architecture, tokenizer, .. }: &Plan<'_>) -> &'static str {
    let marked = TOOL_PARSERS.into_iter().find(|(token, _)| tokenizer.special_token(token).is_some());
    marked.map_or(if architecture.starts_with("Qwen3_5") { "qwen3_coder" } else { "hermes" }, |(_, parser)| parser)
}

impl ExternalEngine for Vllm {
    fn name(&self) -> &'static str {
        "vLLM"
    }

    fn launch(&self, plan: &Plan<'_>) -> Launch {
        let mut environment = vec![("HF_HUB_OFFLINE", "1".into()), ("VLLM_NO_USAGE_STATS", "1".into())];
        environment.push(("VLLM_RPC_BASE_PATH", plan.workspace.path().display().to_string()));
        let mut flags = vec![
            format!("--served-model-name={BASE}"),
            // The model's own defaults for sampling must not show through the submission's settings.
            "--generation-config=vllm".into(),
            "--max-model-len=auto".into(),
            "--enable-prompt-tokens-details".into(),
            "--enable-auto-tool-choice".into(),
            format!("--tool-call-parser={}", tool_parser(plan)),
            "--disable-uvicorn-access-log".into(),
            format!("--tensor-parallel-size={}", plan.gpus),
            match plan.memory {
                Memory::CacheBytes(bytes) => format!("--kv-cache-memory-bytes={bytes}"),
                Memory::ShareOfGpu(share) => format!("--gpu-memory-utilization={share:.3}"),
            },
        ];
        match &plan.nodes {
            Some(Nodes { count, rank, first_host }) => {
                flags.extend([format!("--nnodes={count}"), format!("--node-rank={rank}")]);
                flags.push(format!("--master-addr={first_host}"));
            }
            // Its processes would otherwise listen for each other on the machine's public address.
            None => environment.extend([("VLLM_HOST_IP", "127.0.0.1".into()), ("GLOO_SOCKET_IFNAME", "lo".into())]),
        }
        flags.push(match plan.nodes {
            Some(Nodes { rank: 1.., .. }) => "--headless".into(),
            _ => format!("--uds={}", plan.workspace.socket().display()),
        });
        if let Some(rank) = plan.adapter_rank {
            environment.push(("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1".into()));
            flags.extend(["--enable-lora", "--max-loras=8", "--max-cpu-loras=64"].map(String::from));
            flags.push(format!("--max-lora-rank={}", rank.next_power_of_two().max(8)));
        }
        let serve = vec!["serve".into(), plan.model.display().to_string()];
        Launch { environment, command: [self.args.command(), serve, flags, self.args.flags()].concat() }
    }

    fn is_healthy(&self) -> BoxFuture<'_, bool> {
        self.socket.is_healthy().boxed()
    }

    fn serving(&self) -> BoxFuture<'_, anyhow::Result<Serving>> {
        Box::pin(async {
            let (version, models) = (self.socket.get("/version").await?, self.socket.get(MODELS).await?);
            let context = models["data"][0]["max_model_len"].as_u64().context("it states no max_model_len")?;
            Ok(Serving { version: version["version"].as_str().unwrap_or_default().into(), context: context as usize })
        })
    }
}

#[derive(Deserialize)]
struct Completion {
    choices: Vec<Choice>,
    #[serde(default)]
    usage: Value,
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Option<Vec<u32>>,
    logprobs: Option<Logprobs>,
    /// The first token has none.
    prompt_logprobs: Option<Vec<Option<HashMap<u32, PromptLogprob>>>>,
    finish_reason: Option<String>,
}

/// Each map has the sampled token too, and names tokens as `token_id:N`.
#[derive(Deserialize)]
struct Logprobs {
    top_logprobs: Vec<HashMap<String, f32>>,
}

#[derive(Deserialize)]
struct PromptLogprob {
    logprob: f32,
}

impl Completion {
    fn cached_tokens(&self) -> Option<usize> {
        self.usage["prompt_tokens_details"]["cached_tokens"].as_u64().map(|tokens| tokens as usize)
    }
}

fn by_id(scores: HashMap<String, f32>) -> HashMap<u32, f32> {
    let with_id = |(name, logprob): (String, f32)| Some((name.strip_prefix("token_id:")?.parse().ok()?, logprob));
    scores.into_iter().filter_map(with_id).collect()
}

fn score_of(token: u32, scores: &HashMap<u32, f32>, alternatives: usize) -> Result<TokenScore, Error> {
    let logprob = *scores.get(&token).ok_or_else(|| malformed(format!("token {token} has no log-probability")))?;
    let mut top = Vec::from_iter(scores.iter().map(|(&token, &logprob)| (token, logprob)));
    top.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    top.truncate(alternatives);
    Ok(TokenScore { logprob, top })
}

/// The fields that every completion has, followed by `others`.
fn completion(Prompt { tokens, adapter }: &Prompt, mut others: Value) -> Value {
    (others["model"], others["prompt"]) = (name_of(*adapter).into(), tokens.as_slice().into());
    others["return_tokens_as_token_ids"] = true.into();
    others
}

impl ExternalModel for Vllm {
    fn sample(&self, prompt: Prompt, sampling: Sampling) -> BoxStream<'static, Result<Sampled, Error>> {
        let Sampling { params, seed, max_tokens, stop_tokens, mut stopping_words, logprobs, response_format } =
            sampling;
        let SamplingParams {
            temperature,
            top_k,
            top_p,
            min_p,
            presence_penalty,
            frequency_penalty,
            repetition_penalty,
        } = params;
        stopping_words.truncate(MAX_STOPPING_WORDS);
        let fields = json!({
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "repetition_penalty": repetition_penalty,
            "seed": seed.cast_signed(),
            "max_tokens": max_tokens,
            "ignore_eos": true,
            "stop_token_ids": stop_tokens,
            "stop": stopping_words,
            "logprobs": logprobs,
            "response_format": response_format,
            "return_token_ids": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let mut events = self.socket.clone().events(COMPLETIONS, completion(&prompt, fields));
        Box::pin(try_stream! {
            // The last tokens are held until the usage that follows them, since the caller stops reading at the last.
            let (mut held, mut is_finished) = (Sampled::default(), false);
            while let Some(event) = events.try_next().await? {
                let chunk = Completion::deserialize(event).map_err(malformed)?;
                held.cached_tokens = chunk.cached_tokens();
                for Choice { token_ids, logprobs: scores, finish_reason, .. } in chunk.choices {
                    let mut scores = scores.into_iter().flat_map(|it| it.top_logprobs).map(by_id);
                    for token in token_ids.unwrap_or_default() {
                        let score = logprobs.map(|count| score_of(token, &scores.next().unwrap_or_default(), count));
                        held.tokens.push((token, score.transpose()?));
                    }
                    // vLLM aborts its requests when it is shutting down.
                    (finish_reason.as_deref() != Some("abort")).then_some(()).ok_or(Error::Stopped)?;
                    is_finished = finish_reason.is_some();
                }
                if !is_finished {
                    yield std::mem::take(&mut held);
                }
            }
            yield held;
        })
    }

    fn score_prompt(&self, prompt: Prompt, alternatives: usize) -> BoxFuture<'_, Result<Vec<TokenScore>, Error>> {
        Box::pin(async move {
            let body = completion(&prompt, json!({"max_tokens": 1, "prompt_logprobs": alternatives}));
            let Completion { choices, .. } = self.socket.call(COMPLETIONS, &body).await?;
            let mut scores = choices.into_iter().flat_map(|choice| choice.prompt_logprobs).flatten().skip(1).flatten();
            let score = |&token| {
                let found = scores.next().unwrap_or_default().into_iter().map(|(token, it)| (token, it.logprob));
                score_of(token, &found.collect(), alternatives)
            };
            prompt.tokens[1..].iter().map(score).collect()
        })
    }

    fn score_next(&self, prompt: Prompt, tokens: Vec<u32>) -> BoxFuture<'_, Result<(Vec<f32>, usize), Error>> {
        Box::pin(async move {
            let (mut logprobs, mut cached) = (Vec::new(), None);
            for tokens in tokens.chunks(MAX_SCORED_TOKENS) {
                let body = completion(&prompt, json!({"max_tokens": 1, "logprobs": 0, "logprob_token_ids": tokens}));
                let found: Completion = self.socket.call(COMPLETIONS, &body).await?;
                cached = cached.or(found.cached_tokens());
                let scores = found.choices.into_iter().flat_map(|it| it.logprobs).flat_map(|it| it.top_logprobs).next();
                let scores = by_id(scores.unwrap_or_default());
                for &token in tokens {
                    logprobs.push(score_of(token, &scores, 0)?.logprob);
                }
            }
            Ok((logprobs, cached.unwrap_or_default()))
        })
    }

    fn pass_chat(&self, adapter: Option<AdapterId>, mut body: Value) -> BoxStream<'static, Result<Value, Error>> {
        body["model"] = name_of(adapter).into();
        let socket = self.socket.clone();
        match body["stream"] == true {
            true => socket.events(CHAT_COMPLETIONS, body),
            false => async move { socket.call(CHAT_COMPLETIONS, &body).await }.into_stream().boxed(),
        }
    }

    fn load_adapter(&self, id: AdapterId, weights: AdapterWeights) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            let name = name_of(Some(id));
            let (folder, failed) =
                (self.adapters.join(&name), |cause| Error::Decoding(format!("cannot save it: {cause}")));
            let body = json!({"lora_name": name, "lora_path": folder});
            let saved = tokio::task::spawn_blocking(move || weights.save_plain(&folder, BASE)).await;
            saved.map_err(std::io::Error::from).flatten().map_err(failed)?;
            self.socket.post("/v1/load_lora_adapter", &body).await.map(drop)
        })
    }

    fn unload_adapter(&self, id: AdapterId) {
        let (name, socket, adapters) = (name_of(Some(id)), self.socket.clone(), self.adapters.clone());
        // With no runtime the replica is exiting, and vLLM goes with it.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        runtime.spawn(async move {
            _ = socket.post("/v1/unload_lora_adapter", &json!({"lora_name": name})).await;
            _ = tokio::fs::remove_dir_all(adapters.join(name)).await;
        });
    }
}
