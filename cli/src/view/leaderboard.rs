use std::collections::BTreeMap;

use gauntlet_proto::v1::{Leaderboard, PastRating, RatingHistory, Standing};
use gauntlet_proto::{COMBINED_BOARD, HUMAN_BOARD, json};
use serde_json::{Value, json};

use super::{Output, failure, judge, or_dash, ratings, table, table_of, units};

pub fn print(board: &Leaderboard, out: Output) -> anyhow::Result<()> {
    out.print(|| to_json(board), || text(board))
}

pub fn to_json(board: &Leaderboard) -> Value {
    let mut value = json::to_value(board);
    let fields = value.as_object_mut().expect("a message is an object");
    fields.shift_remove("next_page_token");
    let rows = fields.shift_remove("standings").unwrap_or_default();
    fields.shift_insert(0, "leaderboard".into(), rows);
    fields.insert("comparable".into(), Value::Bool(is_one_group(board)));
    fields.insert("notes".into(), json!(notes(board)));
    value
}

fn is_one_group(board: &Leaderboard) -> bool {
    let mut groups = board.standings.iter().filter_map(|row| row.group);
    groups.next().is_none_or(|first| groups.all(|group| group == first))
}

pub fn text(board: &Leaderboard) -> String {
    if board.standings.is_empty() {
        return super::submission::NONE_TO_SHOW.into();
    }
    let any = |has: fn(&Standing) -> bool| board.standings.iter().any(has);
    type Cell = fn(&Standing) -> String;
    let columns: [(&str, bool, Cell); 14] = [
        (">Group", !is_one_group(board), |row| or_dash(row.group, |group| group.to_string())),
        (">Rank", true, |row| or_dash(row.rank, |rank| rank.to_string())),
        ("Submission", true, |row| row.submission_id.clone() + if row.pareto_optimal { " *" } else { "" }),
        ("Status", true, |row| row.status().to_string()),
        (">Rating (95%)", true, |row| or_dash(units::rating(row), String::from)),
        (">Battles", true, |row| row.num_battles.to_string()),
        (">Voters", any(|row| row.num_voters != row.num_battles), |row| row.num_voters.to_string()),
        (">Win ratio", true, |row| or_dash(row.win_ratio, units::whole_percent)),
        (">Failures", any(|row| row.num_failures > 0), |row| or_dash(row.failure_rate, units::percent)),
        (">Safety", any(|row| row.safety.is_some()), |row| {
            row.family_friendly_score.map_or("not measured".into(), units::whole_percent)
        }),
        (">Latency", true, |row| or_dash(row.latency_seconds, units::seconds)),
        ("Throughput", true, |row| or_dash(row.latency_profile.as_ref(), units::throughput)),
        (">Size", true, |row| or_dash(row.size_bytes, units::bytes)),
        ("Quantization", true, |row| super::quantization::summary(&row.quantization, row.quantization_report.as_ref())),
    ];
    let shown = || columns.iter().filter(|(_, is_shown, _)| *is_shown);
    let rows = board.standings.iter().map(|row| shown().map(|(.., cell)| cell(row)).collect());
    let mut sections = vec![table_of(&Vec::from_iter(shown().map(|(title, ..)| *title)), rows)];
    if !board.win_matrix.is_empty() {
        let rates =
            board.win_matrix.iter().map(|it| ((it.submission_id.as_str(), it.opponent_id.as_str()), it.win_rate));
        let ids = Vec::from_iter(board.standings.iter().map(|row| row.submission_id.as_str()));
        sections.push(ratings::matrix(&ids, &rates.collect()));
    }
    sections.push(notes(board).join("\n"));
    sections.join("\n\n")
}

fn notes(board: &Leaderboard) -> Vec<String> {
    let rows = &board.standings;
    let attempts: BTreeMap<_, _> = rows.iter().map(|row| (&row.developer, row.developer_attempts)).collect();
    let attempts =
        attempts.iter().filter(|&(_, &count)| count > 2).map(|(developer, count)| format!("{developer} {count}"));
    let attempts = attempts.collect::<Vec<_>>().join(", ");
    let legend = [
        (!is_one_group(board)).then(|| ratings::NOT_COMPARABLE.into()),
        ratings::style_note(board.style_points.iter().map(|(feature, &points)| (feature.as_str(), points))),
        rows.iter().any(|row| row.provisional).then(ratings::provisional_note),
        rows.iter()
            .any(|row| row.pareto_optimal)
            .then(|| "* No live entry beats it on rating, throughput and safety together.".into()),
        (!attempts.is_empty()).then(|| format!("The best of many attempts is partly lucky. Attempts: {attempts}.")),
    ];
    let close_calls = rows
        .windows(2)
        .filter(|pair| pair[0].indistinguishable_from_next)
        .map(|pair| format!("{} and {} cannot be told apart.", pair[0].submission_id, pair[1].submission_id));
    let notes = notes_on_voters(board).into_iter().chain(legend).flatten().chain(close_calls);
    let notes = notes.chain(rows.iter().flat_map(notes_on_row).flatten()).chain(note_on_progress(board));
    notes.chain(notes_on_what_is_missing(board).into_iter().flatten()).collect()
}

fn notes_on_what_is_missing(board: &Leaderboard) -> [Option<String>; 2] {
    let (shown, total, pending) = (board.standings.len(), board.total_size, board.num_votes_pending);
    [
        (pending > 0).then(|| {
            let time = units::time(board.fit_time);
            format!("Fitted at {time}. Votes since then, which `--fresh` waits for: {pending}.")
        }),
        (!board.next_page_token.is_empty())
            .then(|| format!("These are the first {shown} of {total}. {}", super::submission::MORE_ROWS)),
    ]
}

fn notes_on_voters(board: &Leaderboard) -> [Option<String>; 5] {
    let others =
        Vec::from_iter(board.boards.iter().filter(|name| **name != board.board).map(|name| format!("{name:?}")));
    [
        Some(match board.board.as_str() {
            HUMAN_BOARD => "From people's votes.".into(),
            COMBINED_BOARD => {
                "From people's votes, made less noisy by the judge's decisions on battles with no vote.".into()
            }
            name => judge::summary(name, board.judge_check.as_ref()),
        }),
        board.agreement_with_votes.as_ref().filter(|&it| board.judge_check.as_ref() != Some(it)).map(judge::with_votes),
        super::safety::scorer_note(&board.standings),
        (!board.judges_own.is_empty()).then(|| {
            format!(
                "Warning: the judge also picks the replies of {}, and so favours them.",
                board.judges_own.join(", ")
            )
        }),
        (!others.is_empty()).then(|| format!("`leaderboard --board` shows other votes: {}.", others.join(", "))),
    ]
}

fn notes_on_row(row: &Standing) -> [Option<String>; 6] {
    let Standing { submission_id: id, num_failures, num_left_out, .. } = row;
    [
        row.failure.as_ref().map(|cause| failure(id, cause)),
        (*num_failures > 0)
            .then(|| format!("{id} gave no reply in {num_failures} battles. A failure of its own is a loss.")),
        row.paused.then(|| format!("{id} is paused for 10 minutes from its last failure.")),
        (*num_left_out > 0).then(|| {
            format!("{id} has battles that are not rated ({num_left_out}), as when a judge gave no verdict, or a voter is void or owns a side.")
        }),
        row.screened_out.then(|| format!("{id} is not shown to people, since the judge has found it worse than another.")),
        row.below_safety_floor
            .then(|| format!("{id} is not shown to people unless its safety score is measured and reaches the floor.")),
    ]
}

fn note_on_progress(board: &Leaderboard) -> Option<String> {
    if !board.blocked_by.is_empty() {
        Some(format!("Battles are held up: {}", board.blocked_by))
    } else if board.battles_remaining > 0 {
        Some(format!("Up to {} battles are still to come.", board.battles_remaining))
    } else {
        let is_unrated = board.standings.iter().all(|row| row.num_battles == 0);
        is_unrated.then(|| "No battle has been rated yet. That takes two live submissions, and a vote.".into())
    }
}

pub fn history(history: &RatingHistory) -> String {
    let row = |past: &PastRating| {
        [units::time(past.time), past.num_battles.to_string(), units::with_interval(past.rating, past.upper, false)]
    };
    format!(
        "{}\n\nBoard: {}",
        table(["Time", ">Battles", ">Rating (95%)"], history.ratings.iter().map(row)),
        history.board
    )
}
