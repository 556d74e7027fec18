//! The names within an export, and the commands that serve it from there.

use gauntlet_intake::spec::chat_settings;
use gauntlet_proto::v1::Submission;
use gauntlet_requests::engine::EngineKind;
use gauntlet_requests::{ENABLE_THINKING, Settings};
use gauntlet_text::Style;

use crate::view::model_card::Commands;

pub const BASE_FOLDER: &str = "base";
pub const REWARD_FOLDER: &str = "reward-model";
pub const SETTINGS_FILE: &str = "settings.json";

/// `adapter_rank` is given if the export is an adapter.
pub fn commands(submission: &Submission, adapter_rank: Option<usize>) -> anyhow::Result<Commands> {
    let (id, spec) = (&submission.id, submission.spec.clone().unwrap_or_default());
    let model = if adapter_rank.is_some() { BASE_FOLDER } else { "." };
    let mut ours = ["gauntlet", "serve", model, "--reward-model", REWARD_FOLDER, "--settings", SETTINGS_FILE]
        .map(String::from)
        .to_vec();
    let mut vllm = ["vllm", "serve", model].map(String::from).to_vec();
    ours.extend(
        Some(EngineKind::of(&spec)).filter(|engine| engine.is_external()).map(|engine| format!("--engine={engine}")),
    );
    if let Some(gpus @ 2..) = spec.gpus {
        ours.push(format!("--gpus={gpus}"));
        vllm.push(format!("--tensor-parallel-size={gpus}"));
    }
    match adapter_rank {
        Some(rank) => {
            ours.push(format!("--adapter={id}=."));
            let rank = format!("--max-lora-rank={}", rank.next_power_of_two().max(8));
            vllm.extend(["--enable-lora".into(), rank, format!("--lora-modules={id}=.")]);
        }
        None => vllm.push(format!("--served-model-name={id}")),
    }
    let Settings { style, mut chat_template_kwargs, .. } = Settings::resolve(&chat_settings(&spec), true)?;
    if style == Style::ChatTemplate {
        // Most templates think unless they are told not to, and we tell them.
        chat_template_kwargs.entry(ENABLE_THINKING).or_insert(false.into());
        vllm.extend(["--default-chat-template-kwargs".into(), serde_json::to_string(&chat_template_kwargs)?]);
    }
    let [gauntlet, vllm] = [ours, vllm].map(|words| join(&words));
    Ok(Commands { gauntlet: gauntlet?, vllm: vllm? })
}

fn join(words: &[String]) -> Result<String, shlex::QuoteError> {
    // An equals sign needs no quotes after a command's name, though `shlex` adds them.
    let is_plain = |word: &str| word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.=".contains(letter));
    let quoted = words.iter().map(|word| if is_plain(word) { Ok(word.into()) } else { shlex::try_quote(word) });
    Ok(quoted.collect::<Result<Vec<_>, _>>()?.join(" "))
}
