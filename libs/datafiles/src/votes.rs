//! Reads files of votes, which say which model won against which.

use std::path::Path;

use foldhash::HashMap;
use gauntlet_requests::Invalid;
use gauntlet_stats::style::{Contrast, contrast};
use gauntlet_stats::{Voter, Votes, Winner};
use unicode_normalization::UnicodeNormalization;

use crate::dialogue::PROMPTS;
use crate::fields::Field;
use crate::replies::{self, PairsFile, Side, written};
use crate::row::{Entry, Kind, Row};
use crate::rows;
use crate::table::Columns;
use crate::winner::{self, CHOICE, MODELS, SIDES};
use crate::{Read, input};

/// The number of models is limited because the time to fit ratings grows with its cube.
pub const MAX_MODELS: usize = 2000;
/// A `chosen` or `rejected` that is longer than this is taken for a reply, and not for a model's name.
const MAX_NAME_BYTES: usize = 100;
/// The most votes that `count` fields may add. Each vote takes memory, so a tiny file could otherwise exhaust it.
const MAX_REPEATS: u32 = 10_000_000;
const NAME_THE_MODELS: &str = "chosen and rejected are replies, name their models in chosen_model and rejected_model";

const COLUMNS: Columns = {
    use Field::*;
    Columns {
        headers: &[
            &[Left, Right, Winner],
            &[Left, ModelB, Winner],
            &[ModelA, Right, Winner],
            &[ModelA, ModelB, Winner],
            &[ModelA, ModelB, WinnerA],
            &[ModelA, ModelB, Game1Winner],
            &[ModelA, ModelB, Preference],
            &[Winner, Loser],
            &[Chosen, Rejected],
            &[ChosenModel, RejectedModel],
        ],
        advice: "no header names the columns model_a, model_b and winner, or chosen and rejected",
    }
};

#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub votes: &'a Path,
    /// A second file that holds the replies by `id`, for votes whose rows lack them.
    pub pairs: Option<&'a Path>,
}

/// Reads the votes. With `with_style`, it also reads the replies and measures how their styles differ.
pub fn read(files: Files, with_style: bool) -> Result<Read<Votes>, Invalid> {
    let pairs = PairsFile::read(files.pairs.filter(|_| with_style))?;
    let (mut votes, mut may_be_replies, mut repeats) = (Votes::default(), false, 0);
    let notes = rows::each(files.votes, COLUMNS, |row| {
        let Some(Vote { models: [left, right], winner, form }) = vote(row)? else { return Ok(()) };
        let style = match (with_style, form) {
            (false, _) => Contrast::default(),
            (true, Form::ChoiceOfReplies) => style_of(replies::sides(row, CHOICE)?),
            (true, _) => pairs.with_replies(row, |_, sides| Ok(style_of(sides)))?,
        };
        may_be_replies |= form == Form::ChoiceOfModels;
        if left == right {
            row.note("left out, as a model met itself");
        } else {
            let count = winner::count(row)?;
            repeats += count.saturating_sub(1);
            if repeats > MAX_REPEATS {
                return Err(format!("the counts up to here add over {MAX_REPEATS} votes"));
            }
            let voter = row.filled(Field::Voter).and_then(|voter| Voter::named(voter.trimmed()));
            (0..count).for_each(|_| votes.add([left, right], winner, style, voter));
        }
        if votes.names().len() > MAX_MODELS { Err(format!("there are more than {MAX_MODELS} models")) } else { Ok(()) }
    })?;
    if votes.all.is_empty() {
        return Err(notes.refusal(files.votes, "it holds no vote between two models"));
    }
    let has_spaces = votes.names().iter().any(|name| name.contains(' '));
    if may_be_replies && has_spaces && votes.names().len() == 2 * votes.all.len() {
        return Err(input::invalid(files.votes, &format!("no model is named twice: if {NAME_THE_MODELS}")));
    }
    let warnings = [pairs.warnings, notes.warnings(files.votes), lookalikes(votes.names())].concat();
    Ok(Read { content: votes, warnings })
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Sides,
    /// `chosen` and `rejected` are replies, and other fields name their models.
    ChoiceOfReplies,
    /// `chosen` and `rejected` are the models.
    ChoiceOfModels,
}

struct Vote<'a> {
    models: [&'a str; 2],
    winner: Winner,
    form: Form,
}

/// Reads a row's vote. Returns `None`, and adds a note, for a row that is left out.
fn vote<'a>(row: &'a Row) -> Result<Option<Vote<'a>>, String> {
    let first_won = |[first, second]: [Field; 2], form| {
        Ok(Some(Vote {
            models: [name(row.required(first)?)?, name(row.required(second)?)?],
            winner: if winner::is_marked_as_tie(row)? { Winner::Tie } else { Winner::Left },
            form,
        }))
    };
    let models = winner::models(row);
    if models.iter().all(Option::is_none) && row.has(Field::Loser) {
        return first_won([Field::Winner, Field::Loser], Form::Sides);
    }
    if !winner::has_result(row) {
        if row.filled(Field::ChosenModel).or(row.filled(Field::RejectedModel)).is_some() {
            return first_won([Field::ChosenModel, Field::RejectedModel], Form::ChoiceOfReplies);
        }
        if let Some(choice) = row.both(CHOICE) {
            let is_reply = |it: &Entry| it.text.len() > MAX_NAME_BYTES || it.trimmed().contains(['\n', '{']);
            if choice.into_iter().any(is_reply) || PROMPTS.iter().chain([&Field::Messages]).any(|&it| row.has(it)) {
                row.note("left out, as chosen and rejected are replies: name their models in chosen_model and rejected_model");
                return Ok(None);
            }
            return first_won(CHOICE, Form::ChoiceOfModels);
        }
    }
    let model = |side: usize| {
        name(models[side].ok_or_else(|| format!("{} or {}: is missing", SIDES[side].name(), MODELS[side].name()))?)
    };
    let models = [model(0)?, model(1)?];
    Ok(winner::winner(row)?.map(|winner| Vote { models, winner, form: Form::Sides }))
}

fn name<'a>(entry: &'a Entry) -> Result<&'a str, String> {
    if entry.kind == Kind::Json && entry.text.starts_with(['[', '{']) {
        return Err(entry.is_not("a model's name"));
    }
    Ok(entry.trimmed())
}

/// Compares the sides' styles. Their shared turns are skipped, since neither model wrote them.
fn style_of([left, right]: [Side; 2]) -> Contrast {
    let shared = replies::shared_length(&left, &right);
    contrast(&written(&left[shared..]), &written(&right[shared..]))
}

fn lookalikes<'a>(names: &'a [String]) -> Vec<String> {
    let mut seen = HashMap::default();
    let lookalike = |name: &'a str| {
        let letters: String = name.nfkc().filter(|letter| !letter.is_whitespace()).collect();
        let other = seen.insert(letters.trim_end_matches('.').to_lowercase(), name)?;
        Some(format!("{other:?} and {name:?} look alike, and are rated as two models"))
    };
    names.iter().map(String::as_str).filter_map(lookalike).collect()
}
