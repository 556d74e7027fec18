//! `gauntlet chat`: one message from the arguments, or a conversation from standard input.

use std::io::IsTerminal;

use gauntlet_proto::json;
use gauntlet_proto::v1::{ChatRequest, ChatResponse, Turn};
use gauntlet_spine::client::Channel;
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};

use super::server::SubmissionArgs;
use crate::spec_args::ParamArgs;
use crate::view::Output;

#[derive(clap::Args)]
pub struct PersonaArgs {
    /// The bot's name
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
}

impl PersonaArgs {
    pub fn into_request(self) -> anyhow::Result<ChatRequest> {
        anyhow::ensure!(self.bot_name != self.user_name, "--user-name: must differ from --bot-name");
        Ok(ChatRequest {
            bot_name: self.bot_name,
            user_name: self.user_name,
            memory: self.memory.unwrap_or_default(),
            prompt: self.prompt.unwrap_or_default(),
            ..ChatRequest::default()
        })
    }
}

/// Reads lines from standard input, skipping blank ones.
pub struct Typed(Lines<BufReader<Stdin>>);

impl Typed {
    pub fn new() -> Self {
        Self(BufReader::new(tokio::io::stdin()).lines())
    }

    pub fn is_by_a_person() -> bool {
        std::io::stdin().is_terminal()
    }

    pub async fn line(&mut self, prompt: &str) -> std::io::Result<Option<String>> {
        loop {
            if Self::is_by_a_person() {
                eprint!("{prompt}");
            }
            match self.0.next_line().await? {
                Some(line) if line.trim().is_empty() => {}
                line => return Ok(line),
            }
        }
    }
}

#[derive(clap::Args)]
pub struct ChatArgs {
    #[command(flatten)]
    submission: SubmissionArgs,
    /// The message to send. Without it, each line of standard input is a turn
    message: Option<String>,
    #[command(flatten)]
    persona: PersonaArgs,
    /// Your id as a product's user, by which a stable name picks its champion or a challenger
    #[arg(long, value_name = "ID")]
    user: Option<String>,
    /// The random seed. The same seed gives the same reply
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Also show the exact model input, and every candidate with its reward
    #[arg(long)]
    candidates: bool,
    #[command(flatten)]
    params: ParamArgs,
}

pub async fn chat(args: ChatArgs, out: Output) -> anyhow::Result<()> {
    let mut request = ChatRequest {
        submission_id: args.submission.id,
        generation_params: Some(args.params.into()),
        seed: args.seed,
        user: args.user.unwrap_or_default(),
        ..args.persona.into_request()?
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
        let mut typed = Typed::new();
        while let Some(line) = typed.line("> ").await? {
            say(gateway, line).await?;
        }
        Ok(())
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
