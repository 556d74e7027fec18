//! Replays a board's votes from the store, for what the ledger's sums cannot give: past ratings, style control, and the
//! combined board.

use std::sync::Arc;

use gauntlet_proto::v1::PastRating;
use gauntlet_stats::style::Control;
use gauntlet_stats::{Poll, Rating, Tally, Vote, Winner, rate};
use tokio::sync::mpsc;
use tonic::Status;

use crate::opinions::Opinions;
use crate::store::{Log, Store, Summary, Voids, timestamp, unavailable};

/// A vote that is void has no winner.
pub type Votes<'a> = &'a mut dyn Iterator<Item = (Summary, Option<Winner>)>;

/// Streams a board's votes to `work`, which runs on a blocking thread, until `count` of them were rated.
pub async fn run<T: Send + 'static>(
    store: &Store,
    board: &str,
    voids: Arc<Voids>,
    mut count: usize,
    work: impl FnOnce(Votes) -> T + Send + 'static,
) -> Result<T, Status> {
    let (sender, mut batches) = mpsc::channel::<Vec<(Summary, Option<Winner>)>>(1);
    let is_wanted = move |(_, winner): &(Summary, Option<Winner>)| {
        let left = count;
        count = count.saturating_sub(winner.iter().len());
        left > 0
    };
    let working =
        on_thread(move || work(&mut std::iter::from_fn(|| batches.blocking_recv()).flatten().take_while(is_wanted)));
    let reading = async move {
        let (log, judge) = Log::of_board(board);
        let rated = |vote: Summary| {
            let winner = vote.winner().filter(|_| !vote.left_out && vote.judge == judge)?;
            let counts = !voids.cover(&vote.voter_key, &vote.voter_user);
            Some((vote, counts.then_some(winner)))
        };
        let (mut sequence, end) = (0, store.ends().await.map_err(unavailable)?.logs[log as usize]);
        while sequence < end {
            let (battles, next) = store.summaries(log, sequence, end).await.map_err(unavailable)?;
            sequence = next;
            if sender.send(battles.into_iter().filter_map(rated).collect()).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    Ok(tokio::try_join!(working, reading)?.0)
}

pub async fn on_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(format!("the ratings failed: {error}")))
}

/// Counts a vote, unless it is void, and returns it with its entries numbered as they are in the ledger.
fn count(tally: &mut Tally, (vote, winner): &(Summary, Option<Winner>)) -> Option<Vote> {
    let entries @ [left, right] = tally.enter(vote.sides());
    let (winner, voter) = ((*winner)?, vote.voter());
    tally.add(vote.sides(), winner, voter);
    tally.note_reuse(entries, vote.flags().is_reused);
    Some(Vote { left, right, winner, style: vote.style(), voter })
}

pub fn poll(votes: Votes, control: Control) -> Poll {
    let mut tally = Tally::default();
    let styled = Vec::from_iter(votes.filter_map(|vote| count(&mut tally, &vote)).filter(|_| control != Control::None));
    match control {
        Control::None => tally.poll(),
        _ => Poll::of_votes(tally.names().len(), styled, control).with_reuse(|pair| tally.reuse(pair)),
    }
}

pub fn combined(votes: Votes, opinions: &Opinions) -> Poll {
    let mut tally = Tally::default();
    let judged = |vote| Some((count(&mut tally, &vote)?, opinions.of_vote(vote.0.sequence)));
    let votes = Vec::from_iter(votes.filter_map(judged));
    opinions.prediction(&tally).poll(tally.names().len(), votes)
}

/// Returns up to `points` past ratings, spread evenly over the entry's `battles`. Each is a new fit of the votes up to
/// that battle, so it is what the board showed then.
pub fn history(votes: Votes, id: &str, battles: u32, points: u32) -> Vec<PastRating> {
    let points = u64::from(points.min(battles));
    let mut earlier = (1..points).map(|point| point * u64::from(battles) / points).peekable();
    let past = |tally: &Tally, millis: i64| {
        let entry = tally.entry(id)?;
        let Rating { rating, lower, upper, record, .. } = rate(&tally.poll(), None).entries[entry]?;
        let time = Some(timestamp(millis));
        Some(PastRating { time, num_battles: record.battles(), rating, lower, upper })
    };
    let (mut tally, mut history, mut own, mut latest) = (Tally::default(), Vec::new(), 0, 0);
    for vote in votes {
        if count(&mut tally, &vote).is_some() {
            (own, latest) = (own + u64::from(vote.0.sides().contains(&id)), vote.0.created_at);
        }
        if earlier.next_if_eq(&own).is_some() {
            history.extend(past(&tally, latest));
        }
    }
    history.extend(past(&tally, latest));
    history
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of `scores` has two ids, and how often each has beaten the other. The votes are one second apart.
    fn votes(scores: &[(&str, &str, u32, u32)]) -> impl Iterator<Item = (Summary, Option<Winner>)> {
        let each = scores.iter().flat_map(|&(left, right, wins, losses)| {
            (0..wins + losses)
                .map(move |battle| (left, right, if battle < wins { Winner::Left } else { Winner::Right }))
        });
        each.zip(0..).map(|((left, right, winner), second)| {
            let (left_id, right_id) = (left.into(), right.into());
            (Summary { left_id, right_id, created_at: second * 1000, ..Summary::default() }, Some(winner))
        })
    }

    #[test]
    fn the_history_is_what_the_board_showed_then() {
        let scores = [("a", "b", 15, 5), ("b", "a", 15, 5), ("b", "c", 1, 0)];
        let past = history(&mut votes(&scores), "a", 40, 20);
        assert!(past.iter().map(|point| point.num_battles).eq((2..=40).step_by(2)));
        for (point, then) in [(&past[9], &scores[..1]), (&past[19], &scores)] {
            assert!(
                (point.rating - rate(&poll(&mut votes(then), Control::None), None).entries[0].unwrap().rating).abs()
                    < 1e-6
            );
        }
        assert_eq!((past[9].time.unwrap().seconds, history(&mut votes(&scores), "idle", 0, 20).len()), (19, 0));
    }
}
