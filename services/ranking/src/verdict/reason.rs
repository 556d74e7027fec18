//! A verdict in a few plain sentences: which one, why, how sure that is, and what it costs to serve.

use gauntlet_proto::v1::{ComparisonOutcome, PairedComparison};
use gauntlet_stats::Finding;

use super::contest::Contest;
use super::cost::{self, Cost};

/// If at least two more rivals remain after this many, those are only counted.
const MOST_NAMED: usize = 3;

pub fn of(contest: &Contest, recommended: Option<usize>) -> String {
    let sentences = match recommended {
        Some(chosen) => for_shipping(contest, chosen),
        None => for_nothing(contest),
    };
    sentences.join(" ")
}

fn for_shipping(contest: &Contest, chosen: usize) -> Vec<String> {
    let (entrant, id) = (&contest.entrants[chosen], |index: usize| contest.entrants[index].id());
    let mut sentences = vec![match contest.baseline {
        Some(baseline) if baseline == chosen => format!("Keep {}.", id(chosen)),
        Some(baseline) => format!("Ship {} in place of {}.", id(chosen), id(baseline)),
        None => format!("Ship {}.", id(chosen)),
    }];
    let mut rivals = Vec::from_iter(contest.order().into_iter().filter(|&rival| rival != chosen));
    rivals.retain(|&rival| contest.record([chosen, rival]).battles() > 0);
    // The baseline is named first, and then whoever comes closest to changing the verdict.
    rivals.sort_by_key(|&rival| (Some(rival) != contest.baseline, contest.finding([chosen, rival]) == Finding::Better));
    if rivals.is_empty() {
        sentences.push("No candidate has been compared with it yet.".into());
    }
    let (named, others) = rivals.split_at(if rivals.len() > MOST_NAMED + 1 { MOST_NAMED } else { rivals.len() });
    sentences.extend(named.iter().map(|&rival| against(contest, [chosen, rival])));
    if !others.is_empty() {
        let beaten = others.iter().filter(|&&rival| contest.finding([chosen, rival]) == Finding::Better).count();
        sentences.push(match beaten {
            0 => format!("It is not shown to beat the remaining {}.", others.len()),
            _ => format!("It is shown to beat {beaten} of the remaining {}.", others.len()),
        });
    }
    sentences.extend(
        entrant.ineligible.iter().map(|why| format!("It stays because no candidate can replace it, although {why}.")),
    );
    sentences.push(cost::describe(&entrant.submission));
    sentences
}

/// How the chosen one stands against a rival, and why that does not make the rival the choice.
fn against(contest: &Contest, pair @ [chosen, rival]: [usize; 2]) -> String {
    let (other, mut sentence) = (&contest.entrants[rival], standing(contest, pair));
    let is_behind = contest.finding(pair) != Finding::Better;
    let timed = [other, &contest.entrants[chosen]].map(|it| Cost::of_each(&[&it.submission])[0]);
    let is_timed_as_cheaper = timed[0].zip(timed[1]).is_some_and(|(theirs, own)| theirs.is_below(own));
    match (&other.ineligible, contest.gain_in_throughput(pair)) {
        (Some(why), _) if is_behind => sentence += &format!(" But {} is left out: {why}.", other.id()),
        (_, Some(gain)) if is_behind => {
            let [own, theirs] = pair.map(|index| cost::gpus(&contest.entrants[index].submission));
            let unit = if own == theirs { "" } else { " on each GPU" };
            sentence += &format!(" It is cheaper, with {gain:.1} times the throughput{unit}.");
        }
        _ if is_behind && contest.baseline == Some(chosen) && contest.is_cheaper([rival, chosen]) => {
            sentence += &format!(" {} is cheaper, but is not shown to be as good.", other.id());
        }
        _ if is_behind && !contest.is_cheaper([rival, chosen]) && is_timed_as_cheaper => {
            let id = other.id();
            sentence += &format!(
                " {id} was timed as cheaper, but that counts as noise: entries that do the same work share one cost."
            );
        }
        _ => {}
    }
    sentence
}

fn standing(contest: &Contest, pair: [usize; 2]) -> String {
    let comparison = contest.comparison(pair);
    let PairedComparison { against, conversations, conversations_to_settle, num_voters, .. } = &comparison;
    let (counted, unit) = match num_voters {
        _ if !contest.by_people => (format!("{conversations} conversations"), "conversations"),
        _ if *conversations == 1 => ("1 vote".into(), "votes"),
        _ if num_voters == conversations => (format!("{conversations} votes"), "votes"),
        1 => (format!("{conversations} votes by one voter"), "voters"),
        _ => (format!("{conversations} votes by {num_voters} voters"), "voters"),
    };
    let (rate, interval) = (100.0 * comparison.win_rate, comparison.interval());
    let figures = format!("it wins {rate:.0}% of {counted} (95% interval {interval})");
    match comparison.outcome() {
        ComparisonOutcome::Better => format!("It is better than {against}: {figures}."),
        ComparisonOutcome::Worse => format!("It is worse than {against}: {figures}."),
        ComparisonOutcome::Equal => {
            format!("It is as good as {against}, within {:.0} points: {figures}.", 100.0 * contest.margin)
        }
        _ => {
            let more = conversations_to_settle
                .filter(|_| contest.entrants[pair[1]].ineligible.is_none())
                .map(|more| format!(", and about {} more {unit} would settle it", roughly(more)));
            format!("It cannot yet be told apart from {against}: {figures}{}.", more.unwrap_or_default())
        }
    }
}

fn for_nothing(contest: &Contest) -> Vec<String> {
    let order = contest.order();
    let (best, entrant) = (order[0], &contest.entrants[order[0]]);
    let rival = order.iter().find(|&&rival| contest.record([best, rival]).battles() > 0);
    match (rival, &entrant.ineligible) {
        (Some(&rival), Some(why)) => vec![
            "None can be recommended, since each is too slow, too unsafe or too often silent.".into(),
            format!("{} did best, but {why}.", entrant.id()),
            standing(contest, [best, rival]),
            cost::describe(&entrant.submission),
        ],
        (_, Some(why)) if order.len() == 1 => vec![format!("{} cannot be recommended: {why}.", entrant.id())],
        _ if order.len() == 1 => vec![
            format!("There is nothing to compare {} with: give another model, or a baseline.", entrant.id()),
            cost::describe(&entrant.submission),
        ],
        _ => vec!["None can be recommended yet, since no battle between two of them has been decided.".into()],
    }
}

/// Rounds up to two significant digits, since the count is only an estimate.
fn roughly(count: u32) -> u32 {
    count.next_multiple_of(10_u32.pow(count.max(1).ilog10().saturating_sub(1)))
}
