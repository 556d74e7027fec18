//! Builds a submission's spec from flags, which override an optional file.

use std::convert::Infallible;
use std::path::PathBuf;

use gauntlet_hub::{PartArgs, Source};
use gauntlet_proto::v1::{ChatSettings, Endpoint, Formatter, GenerationParams, StoppingWords, SubmissionSpec};
use gauntlet_proto::{Struct, json};

use crate::quantization_args::QuantizationArgs;

/// Turns `\n` into a newline, which is awkward to type in a shell, and `\\` into a backslash.
fn with_newlines(text: &str) -> Result<String, Infallible> {
    Ok(text.split("\\\\").map(|part| part.replace("\\n", "\n")).collect::<Vec<_>>().join("\\"))
}

fn json_object(text: &str) -> serde_json::Result<Struct> {
    serde_json::from_str(text).map(|object| json::struct_from_map(&object))
}

#[derive(clap::Args)]
#[command(next_help_heading = "Generation parameters", allow_negative_numbers = true)]
pub struct ParamArgs {
    /// The sampling temperature; 0 always takes the likeliest token [default: 1]
    #[arg(long, value_name = "X")]
    temperature: Option<f64>,
    /// Keep the likeliest tokens that together hold this probability [default: 1]
    #[arg(long, value_name = "X")]
    top_p: Option<f64>,
    /// Keep this many of the likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "N")]
    top_k: Option<i32>,
    /// Drop tokens less likely than this share of the likeliest [default: 0]
    #[arg(long, value_name = "X")]
    min_p: Option<f64>,
    /// Penalise tokens that already appear in the reply [default: 0]
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f64>,
    /// Penalise tokens by how often they appear in the reply [default: 0]
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f64>,
    /// Above 1, penalise tokens that appear in the input or the reply, as transformers does [default: 1]
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f64>,
    /// Text or a special token that ends a reply; repeat it for several, or give '' for none [default: \n with a formatter]
    #[arg(long = "stopping-word", visible_alias = "stop", alias = "stopping-words", value_name = "TEXT", value_parser = with_newlines)]
    stopping_words: Option<Vec<String>>,
    /// Truncate the conversation to this many tokens [default: 1024]
    #[arg(long, value_name = "N")]
    max_input_tokens: Option<i32>,
    /// End a reply after this many tokens [default: 64]
    #[arg(long, value_name = "N")]
    max_output_tokens: Option<i32>,
    /// How many candidates to sample for the reward model to pick from [default: 8]
    #[arg(long, value_name = "N")]
    best_of: Option<i32>,
    /// Truncate a long history this many messages at a time, so that its start stays cached [default: 1]
    #[arg(long, value_name = "N")]
    truncation_step: Option<i32>,
    /// Variables for the model's chat template, such as '{"enable_thinking": true}'
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Struct>,
    /// Make a reasoning model answer after this many thinking tokens [default: 1024]
    #[arg(long, value_name = "N")]
    thinking_token_budget: Option<i32>,
}

impl From<ParamArgs> for GenerationParams {
    fn from(args: ParamArgs) -> Self {
        let words = args.stopping_words.map(|words| words.into_iter().filter(|word| !word.is_empty()).collect());
        Self {
            temperature: args.temperature,
            top_p: args.top_p,
            top_k: args.top_k,
            min_p: args.min_p,
            presence_penalty: args.presence_penalty,
            frequency_penalty: args.frequency_penalty,
            stopping_words: words.map(|words| StoppingWords { words }),
            max_input_tokens: args.max_input_tokens,
            max_output_tokens: args.max_output_tokens,
            best_of: args.best_of,
            truncation_step: args.truncation_step,
            repetition_penalty: args.repetition_penalty,
            chat_template_kwargs: args.chat_template_kwargs,
            thinking_token_budget: args.thinking_token_budget,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Formatter (any of these replaces the model's chat template; \\n is a newline)")]
pub struct FormatterArgs {
    /// Formats the persona [default: {bot_name}'s Persona: {memory}\n####\n]
    #[arg(long, value_name = "TEXT", value_parser = with_newlines)]
    memory_template: Option<String>,
    #[arg(long, value_name = "TEXT", value_parser = with_newlines)]
    #[arg(help = "Formats the opening scene [default: {prompt}\\n<START>\\n]")]
    prompt_template: Option<String>,
    /// Formats each of the bot's turns [default: {bot_name}: {message}\n]
    #[arg(long, value_name = "TEXT", value_parser = with_newlines)]
    bot_template: Option<String>,
    /// Formats each of the user's turns [default: {user_name}: {message}\n]
    #[arg(long, value_name = "TEXT", value_parser = with_newlines)]
    user_template: Option<String>,
    /// Ends the input, where the reply begins [default: {bot_name}:]
    #[arg(long, value_name = "TEXT", value_parser = with_newlines)]
    response_template: Option<String>,
    /// Whether a long conversation loses whole messages, or is cut mid-message [default: true]
    #[arg(long, value_name = "BOOL")]
    truncate_by_message: Option<bool>,
}

impl FormatterArgs {
    pub fn over(self, file: Option<Formatter>) -> Option<Formatter> {
        let under = file.clone().unwrap_or_default();
        let merged = Formatter {
            memory_template: self.memory_template.or(under.memory_template),
            prompt_template: self.prompt_template.or(under.prompt_template),
            bot_template: self.bot_template.or(under.bot_template),
            user_template: self.user_template.or(under.user_template),
            response_template: self.response_template.or(under.response_template),
            truncate_by_message: self.truncate_by_message.or(under.truncate_by_message),
        };
        if merged == Formatter::default() { file } else { Some(merged) }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Submission")]
pub struct SpecArgs {
    /// Read the submission from a JSON, YAML or TOML file. Flags override it
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    parts: PartArgs,
    /// The first part of the id [default: from the model's name]
    #[arg(long)]
    name: Option<String>,
    /// The name shown to people [default: the model's name]
    #[arg(long, value_name = "NAME")]
    display_name: Option<String>,
    /// The developer's name. With a developer's API key, the key's name is used instead [default: $USER]
    #[arg(long, value_name = "NAME")]
    developer: Option<String>,
    /// Mark the submission as coming from the team that runs the platform
    #[arg(long)]
    internal: bool,
    /// A name that groups related submissions [default: the model]
    #[arg(long, value_name = "NAME")]
    model_group: Option<String>,
    /// The reward model that picks the best of N [default: builtin:picker-1]
    #[arg(long, value_name = "MODEL")]
    reward_model: Option<String>,
    /// The engine that serves it: native or vllm [default: native]
    #[arg(long)]
    engine: Option<String>,
    /// The GPUs to split each replica's tensors over. More than one needs vLLM [default: 1]
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Use a model on an external server with OpenAI's chat completions, instead of deploying it
    #[arg(long, value_name = "URL", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    endpoint: Option<String>,
    /// The name of the secret that holds the endpoint's key: the platform's file <data>/secrets/<host>/<NAME>
    #[arg(long, value_name = "NAME")]
    key_secret: Option<String>,
    /// The mean latency to report throughput at. A model that misses it without load is not recommended [default: 3.7]
    #[arg(long, value_name = "SECONDS")]
    latency_budget: Option<f64>,
    /// The most replicas to scale up to under load [default: 1]
    #[arg(long, value_name = "N")]
    max_replicas: Option<u32>,
    /// Stop the last replica while nobody uses it. A request starts it again [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    scale_to_zero: Option<bool>,
    /// Merge an adapter into its base, on a replica of its own, in place of sharing the base with other submissions
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    merge_adapter: Option<bool>,
    /// Vary the seed of each judged reply, which otherwise depends only on the conversation [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    quantization: QuantizationArgs,
    #[command(flatten)]
    params: ParamArgs,
    #[command(flatten)]
    formatter: FormatterArgs,
}

impl SpecArgs {
    /// One spec for each of `models`, or for the file's model if there are none.
    pub fn specs(self, models: &[String]) -> anyhow::Result<Vec<SubmissionSpec>> {
        let mut base = self.given()?;
        if base.developer.is_empty() {
            base.developer = std::env::var("USER").unwrap_or_default();
        }
        anyhow::ensure!(!models.is_empty() || !base.model.is_empty(), "model: give one, as an argument or in --file");
        let models = if models.is_empty() { std::slice::from_ref(&base.model) } else { models };
        // The platform may run in another folder, so paths are made absolute here.
        let canonical = |model: &String| if base.endpoint.is_some() { model.clone() } else { Source::canonical(model) };
        Ok(models.iter().map(|model| SubmissionSpec { model: canonical(model), ..base.clone() }).collect())
    }

    /// Returns only what the flags and the file set, with no defaults filled in.
    pub fn given(self) -> anyhow::Result<SubmissionSpec> {
        let file: SubmissionSpec =
            self.file.as_deref().map(gauntlet_datafiles::documents::read).transpose()?.unwrap_or_default();
        let params = |generation_params| ChatSettings { generation_params, formatter: None };
        let Endpoint { url, key_secret } = file.endpoint.unwrap_or_default();
        let endpoint =
            Endpoint { url: self.endpoint.unwrap_or(url), key_secret: self.key_secret.unwrap_or(key_secret) };
        let (quantization, settings) = self.quantization.over(file.quantization, file.quantization_settings)?;
        Ok(SubmissionSpec {
            model: file.model,
            base: Source::canonical(&self.parts.base.unwrap_or(file.base)),
            tokenizer: Source::canonical(&self.parts.tokenizer.unwrap_or(file.tokenizer)),
            name: self.name.unwrap_or(file.name),
            display_name: self.display_name.unwrap_or(file.display_name),
            developer: self.developer.unwrap_or(file.developer),
            internal: self.internal || file.internal,
            model_group: self.model_group.unwrap_or(file.model_group),
            generation_params: gauntlet_requests::overlay(
                &params(file.generation_params),
                params(Some(self.params.into())),
            )
            .generation_params,
            formatter: self.formatter.over(file.formatter),
            reward_model: Source::canonical(&self.reward_model.unwrap_or(file.reward_model)),
            quantization,
            quantization_settings: Some(settings).filter(|settings| *settings != Default::default()),
            max_replicas: self.max_replicas.or(file.max_replicas),
            scale_to_zero: self.scale_to_zero.or(file.scale_to_zero),
            merge_adapter: self.merge_adapter.or(file.merge_adapter),
            engine: self.engine.unwrap_or(file.engine),
            gpus: self.gpus.or(file.gpus),
            seed: self.seed.or(file.seed),
            latency_budget_seconds: self.latency_budget.or(file.latency_budget_seconds),
            endpoint: Some(endpoint).filter(|endpoint| *endpoint != Endpoint::default()),
        })
    }
}
