//! `gauntlet export-votes`: people's votes with their conversations, to rate models or train on.

use std::cell::Cell;
use std::path::PathBuf;

use anyhow::Context;
use gauntlet_proto::v1::{Battle, BattleSide, ChatRequest, ListBattlesRequest, Outcome, Turn};
use gauntlet_proto::{HUMAN_BOARD, paging};
use gauntlet_requests::conversations::DEFAULT_BOT_NAME;
use gauntlet_spine::client::Channel;
use serde_json::{Value, json};
use tonic::Status;

use super::output_file::check_writable;
use super::server::ServerArgs;
use crate::view::{self, Output};

#[derive(clap::Args)]
pub struct ExportVotesArgs {
    /// The file to write, as CSV unless --trl is given
    file: PathBuf,
    /// Write JSON Lines of prompt, chosen and rejected, as TRL's trainers read them. Ties are left out
    #[arg(long)]
    trl: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn export_votes(ExportVotesArgs { file, trl, server }: ExportVotesArgs, out: Output) -> anyhow::Result<()> {
    check_writable("FILE", &file)?;
    if !trl && file.extension().is_some_and(|it| it.to_string_lossy().to_lowercase().starts_with("json")) {
        eprintln!("warning: {} will hold CSV, despite its name. --trl writes JSON Lines", file.display());
    }
    let rows = server.call(async |gateway| Ok(rows(gateway, if trl { preference } else { vote }).await?)).await?;
    if trl {
        let lines = String::from_iter(rows.iter().map(|row| format!("{row}\n")));
        std::fs::write(&file, lines).with_context(|| format!("cannot write {}", file.display()))?;
    } else {
        view::sheet::export(Some(&file), &rows)?;
    }
    out.print(|| json!({"votes": rows.len()}), || format!("Votes written to {}: {}", file.display(), rows.len()))
}

/// Each page becomes rows at once, so that the battles' candidates are never all in memory.
async fn rows(gateway: &Channel, row: fn(&Battle) -> Option<Value>) -> Result<Vec<Value>, Status> {
    let is_rated = |battle: &&Battle| {
        battle.left_out.is_empty() && battle.has_text() && battle.sides().iter().all(|it| it.error.is_empty())
    };
    let without_text = Cell::new(0);
    let page = async |page_token| {
        let request =
            ListBattlesRequest { page_token, board: HUMAN_BOARD.into(), with_details: true, ..Default::default() };
        let page = gateway.ranking().list_battles(request).await?.into_inner();
        without_text.set(without_text.get() + page.battles.iter().filter(|battle| !battle.has_text()).count());
        Ok((Vec::from_iter(page.battles.iter().filter(is_rated).filter_map(row)), page.next_page_token))
    };
    let rows = paging::all(&page).await?;
    if without_text.get() > 0 {
        eprintln!(
            "warning: votes left out, as their text is erased, or for other developers and admins: {}",
            without_text.get()
        );
    }
    Ok(rows)
}

fn vote(battle: &Battle) -> Option<Value> {
    let [left, right] = battle.sides();
    Some(json!({
        "left": left.submission_id,
        "right": right.submission_id,
        "winner": battle.outcome().to_string().replace(' ', "_"),
        "prompt": battle.last_turn.as_ref().map(|turn| &turn.message),
        "left_reply": left.reply,
        "right_reply": right.reply,
        "messages": messages(battle).to_string(),
        "voter": battle.voter.as_ref().map(|voter| &voter.id),
    }))
}

fn preference(battle: &Battle) -> Option<Value> {
    let [chosen, rejected] = match (battle.outcome(), battle.sides()) {
        (Outcome::Left, sides) => sides,
        (Outcome::Right, [left, right]) => [right, left],
        _ => return None,
    };
    let reply = |side: &BattleSide| json!([{"role": "assistant", "content": side.reply}]);
    (chosen.reply != rejected.reply).then(|| {
        json!({
            "prompt": messages(battle),
            "chosen": reply(chosen),
            "rejected": reply(rejected),
            "chosen_model": chosen.submission_id,
            "rejected_model": rejected.submission_id,
        })
    })
}

/// The conversation as OpenAI's messages. A battle from release e57efac has only its last turn.
fn messages(battle: &Battle) -> Value {
    let last_alone = ChatRequest { chat_history: Vec::from_iter(battle.last_turn.clone()), ..ChatRequest::default() };
    let ChatRequest { bot_name, memory, prompt, chat_history, .. } = battle.chat.as_ref().unwrap_or(&last_alone);
    let bot_name = if bot_name.is_empty() { DEFAULT_BOT_NAME } else { bot_name };
    let system = Vec::from_iter([memory, prompt].into_iter().filter(|text| !text.is_empty()).cloned()).join("\n\n");
    let opening = (!system.is_empty()).then(|| json!({"role": "system", "content": system}));
    let turn = |Turn { sender, message }: &Turn| json!({"role": if sender == bot_name { "assistant" } else { "user" }, "content": message});
    opening.into_iter().chain(chat_history.iter().map(turn)).collect()
}
