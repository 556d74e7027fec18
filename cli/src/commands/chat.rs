//! `gauntlet chat`: one message from the arguments, or a conversation from standard input.

use std::io::IsTerminal;

use gauntlet_proto::json;
use gauntlet_proto::v1::{ChatRequest, ChatResponse, Turn};
use gauntlet_spine::client::Channel;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::client::SubmissionArgs;
use crate::spec_args::ParamArgs;
use crate::view::Output;

#[derive(clap::Args)]
pub struct ChatArgs {
    #[command(flatten)]
    submission: SubmissionArgs,
    /// What to say. Without it, each line of standard input is a turn
    message: Option<String>,
    /// The name of the one who replies
    #[arg(long, default_value = "Bot", value_name = "NAME")]
    bot_name: String,
    /// Your name
    #[arg(long, default_value = "User", value_name = "NAME")]
    user_name: String,
    /// The bot's persona
    #[arg(long, value_name = "TEXT")]
    memory: Option<String>,
    /// An opening scene or example
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// The same seed gives the same reply
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Also show the exact model input, and every candidate with its reward
    #[arg(long)]
    candidates: bool,
    #[command(flatten)]
    params: ParamArgs,
}

pub async fn chat(args: ChatArgs, out: Output) -> anyhow::Result<()> {
    anyhow::ensure!(args.bot_name != args.user_name, "--user-name: must differ from --bot-name");
    let mut request = ChatRequest {
        submission_id: args.submission.id,
        bot_name: args.bot_name,
        user_name: args.user_name,
        memory: args.memory.unwrap_or_default(),
        prompt: args.prompt.unwrap_or_default(),
        generation_params: Some(args.params.into()),
        seed: args.seed,
        ..ChatRequest::default()
    };
    let mut say = async |gateway: &Channel, message| {
        request.chat_history.push(Turn { sender: request.user_name.clone(), message });
        let response = gateway.inference().chat(request.clone()).await?.into_inner();
        out.print(
            || json::to_value(&response),
            || if args.candidates { explain(&response) } else { response.reply.clone() },
        )?;
        request.chat_history.push(Turn { sender: request.bot_name.clone(), message: response.reply });
        anyhow::Ok(())
    };
    let converse = async |gateway: &Channel| {
        if let Some(message) = args.message {
            return say(gateway, message).await;
        }
        let mut lines = BufReader::new(tokio::io::stdin()).lines();
        loop {
            if std::io::stdin().is_terminal() {
                eprint!("> ");
            }
            match lines.next_line().await? {
                None => return Ok(()),
                Some(line) if line.trim().is_empty() => {}
                Some(line) => say(gateway, line).await?,
            }
        }
    };
    args.submission.server.call(converse).await
}

fn explain(response: &ChatResponse) -> String {
    let candidates =
        response.candidates.iter().map(|candidate| format!("{:>7.2}  {:?}\n", candidate.reward(), candidate.text));
    format!(
        "Model input:\n{}\n\nCandidates, with their rewards:\n{}\nReply:\n{}",
        response.model_input,
        candidates.collect::<String>(),
        response.reply
    )
}
