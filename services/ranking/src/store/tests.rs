use std::time::Duration;

use futures::future::{join, join_all};
use gauntlet_proto::v1::{BattleSide, CastVoteRequest, FinishReason, JudgeCheck, Signal, Voter};
use gauntlet_requests::{conversations, sampled};
use gauntlet_spine::now_millis;
use gauntlet_spine::reply_id::{self, ReplyId};
use gauntlet_stats::Record;

use super::summaries::PACK_SPAN;
use super::*;
use crate::ballot_box::BallotBox;
use crate::ledger::Ledger;

gauntlet_db::on_both_databases!(
    every_vote_counts_once_in_every_copy_that_reads_while_they_write,
    packs_hold_what_the_rows_do_from_any_place,
    a_judges_battle_that_two_copies_hold_counts_once,
    battles_are_listed_by_loser_and_opponent_in_either_order,
    the_first_score_of_an_answer_stays,
    a_requested_comparison_lapses_unless_it_is_asked_for_again,
    a_judge_that_is_trained_again_gets_the_next_version,
    one_copy_has_the_turn_until_it_ends_or_lapses,
    a_nul_fails_no_query_and_no_other_vote,
    a_lapsed_battle_loses_its_text_and_still_counts,
    an_earlier_record_has_the_rated_results_of_one_board_from_either_side,
    a_small_check_does_not_replace_a_large_one,
    a_voter_is_listed_voided_in_every_copy_and_erased,
    an_opinion_is_asked_for_once_and_meets_its_vote,
    signals_count_once_and_a_later_thumb_replaces_the_first,
);

fn battle(id: impl ToString, [left, right]: [&str; 2], outcome: Outcome) -> Battle {
    let [left, right] = [left, right].map(|id| Some(BattleSide { submission_id: id.into(), ..Default::default() }));
    let time = Some(std::time::SystemTime::now().into());
    Battle { id: id.to_string(), left, right, outcome: outcome.into(), time, ..Battle::default() }
}

fn vote(id: impl ToString) -> CastVoteRequest {
    CastVoteRequest { battle_id: id.to_string(), outcome: Outcome::Left.into(), ..Default::default() }
}

async fn open(location: &Location) -> Store {
    Store::open(location).await.unwrap()
}

async fn counted(ledger: &Ledger) -> usize {
    ledger.catch_up().await.unwrap();
    ledger.read(HUMAN_BOARD, |board| board.tally.votes())
}

async fn every_vote_counts_once_in_every_copy_that_reads_while_they_write(location: Location) {
    const VOTES: usize = 200;
    let copies = [open(&location).await, open(&location).await];
    let open = Vec::from_iter((0..VOTES).map(|id| battle(id, ["a", "b"], Outcome::Unspecified)));
    copies[0].add(Log::HumanBattles, &open).await.unwrap();
    // Each vote goes to both copies, which work through the votes from opposite ends.
    let cast = async |(store, ids): (&Store, Vec<usize>)| {
        let ballot_box = BallotBox::open(store.clone());
        for ids in ids.chunks(4) {
            join_all(ids.iter().map(|id| ballot_box.cast(vote(id), None)))
                .await
                .into_iter()
                .for_each(|it| drop(it.unwrap()));
        }
    };
    let ledgers = copies.clone().map(|store| Ledger::new(store, &[]));
    let follow = async |ledger| while counted(ledger).await < VOTES {};
    let voting = join_all(copies.iter().zip([(0..VOTES).collect(), (0..VOTES).rev().collect()]).map(cast));
    tokio::time::timeout(Duration::from_secs(120), join(voting, join_all(ledgers.iter().map(follow)))).await.unwrap();
    assert_eq!(join_all(ledgers.iter().map(counted)).await, [VOTES; 2]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use infra/scripts/with-servers"]
async fn a_vote_waits_for_one_that_has_an_earlier_number_and_is_slow_to_commit() {
    let (store, log) = (open(&gauntlet_db::scratch::postgres().await).await, Log::HumanVotes);
    let ledger = Ledger::new(store.clone(), &[]);
    let slow = alone(&store.database, log.table()).await.unwrap();
    slow.execute(&log.insert(vec![row(&battle("slow", ["a", "b"], Outcome::Left), ReplyFlags::default())]))
        .await
        .unwrap();
    let later = [battle("later", ["a", "b"], Outcome::Left)];
    let commit_once_it_waits = async {
        let waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
        while store.database.execute_unprepared(waiting).await.unwrap().rows_affected() == 0 {
            assert_eq!(counted(&ledger).await, 0);
        }
        slow.commit().await.unwrap();
    };
    join(store.add(log, &later), commit_once_it_waits).await.0.unwrap();
    assert_eq!(counted(&ledger).await, 2);
}

async fn packs_hold_what_the_rows_do_from_any_place(location: Location) {
    let (store, log) = (open(&location).await, Log::HumanVotes);
    let all = Vec::from_iter((0..2 * PACK_SPAN + 10).map(|id| battle(id, [&id.to_string(), "b"], Outcome::Tie)));
    for battles in all.chunks(500) {
        // The repeats leave gaps among PostgreSQL's numbers.
        store.add(log, &[battles, &all[..3]].concat()).await.unwrap();
    }
    let end = store.ends().await.unwrap().logs[log as usize];
    // The first reading makes the packs, and the others find them.
    for skipped in [0, 0, 7] {
        let (mut sequence, mut read) = (skipped, Vec::new());
        while sequence < end {
            let (summaries, next) = store.summaries(log, sequence, end).await.unwrap();
            read.extend(summaries.into_iter().map(|summary| summary.left_id));
            sequence = next;
        }
        assert!(read.iter().eq(all[skipped as usize..].iter().map(|battle| &battle.id)));
    }
    assert_eq!(entity::pack::Entity::find().all(&store.database).await.unwrap().len(), 2);
}

async fn a_judges_battle_that_two_copies_hold_counts_once(location: Location) {
    let (copies, set) = ([open(&location).await, open(&location).await], sampled::shuffled(conversations::built_in()));
    let mut held =
        Battle { judge: "j".into(), conversation_id: set[3].id.clone(), ..battle("one", ["b", "a"], Outcome::Left) };
    held.left.iter_mut().for_each(|side| (side.reply, side.finish_reason) = ("Hi".into(), FinishReason::Length.into()));
    let held = [(held.clone(), ReplyFlags::of(&held))];
    join_all(copies.iter().map(|store| store.add_judged(&held))).await.into_iter().for_each(Result::unwrap);

    let ledger = Ledger::new(copies[0].clone(), &set);
    ledger.catch_up().await.unwrap();
    ledger.read("j", |board| {
        let (history, [a, b]) =
            (board.head_to_head.between(["a", "b"]), ["a", "b"].map(|id| board.head_to_head.replies(id)));
        assert_eq!(
            (history.result.record, Vec::from_iter(history.met.ones())),
            (Record { wins: 0, losses: 1, ties: 0 }, vec![3])
        );
        assert_eq!([a.empty, a.cut_off, b.empty, b.cut_off], [1, 0, 0, 1]);
    });
}

async fn battles_are_listed_by_loser_and_opponent_in_either_order(location: Location) {
    let store = open(&location).await;
    let votes = [
        battle(0, ["a", "b"], Outcome::Right),
        battle(1, ["b", "a"], Outcome::Right),
        battle(2, ["c", "a"], Outcome::Left),
        battle(3, ["a", "b"], Outcome::Tie),
    ];
    store.add(Log::HumanVotes, &votes).await.unwrap();
    let own = || BattleFilter { submission_id: "a", ..BattleFilter::default() };
    let ids = async |only, after| {
        String::from_iter(store.list(Log::HumanVotes, only, after, 10).await.unwrap().into_iter().map(|(_, it)| it.id))
    };
    assert_eq!(ids(BattleFilter { lost: true, ..own() }, 0).await, "02");
    assert_eq!(ids(BattleFilter { opponent_id: "b", newest_first: true, ..own() }, 0).await, "310");
    assert_eq!(ids(BattleFilter { newest_first: true, ..own() }, 3).await, "10");
}

async fn the_first_score_of_an_answer_stays(location: Location) {
    let (store, asked) = (open(&location).await, ["x".to_owned(), "y".to_owned()]);
    for score in [0.25, 9.0] {
        store.add_scores("j", "a", &[("x".into(), score)]).await.unwrap();
    }
    assert_eq!(store.scores("j", "a", &asked).await.unwrap(), [("x".into(), 0.25)].into());
    assert!(store.scores("another", "a", &asked).await.unwrap().is_empty());
}

async fn a_requested_comparison_lapses_unless_it_is_asked_for_again(location: Location) {
    let (store, hour) = (open(&location).await, 3_600_000);
    store.request_comparisons(&[(["a", "b"], 2), (["a", "c"], 2)], 0).await.unwrap();
    store.request_comparisons(&[(["a", "c"], 2)], 2 * hour).await.unwrap();
    store.clear_comparisons(25 * hour).await.unwrap();
    assert_eq!(store.requested_comparisons().await.unwrap(), [(["a".into(), "c".into()], 2)]);
}

async fn a_judge_that_is_trained_again_gets_the_next_version(location: Location) {
    let store = open(&location).await;
    for (model, revision, version) in [("m", "x", 1), ("other", "y", 1), ("m", "y", 2), ("m", "x", 1)] {
        assert_eq!(store.judge_version(model, revision).await.unwrap(), version);
    }
}

async fn one_copy_has_the_turn_until_it_ends_or_lapses(location: Location) {
    let (lease, turn) = (open(&location).await.judging_lease(), RoleLease::TERM.as_millis() as i64);
    let take = async |holder, now| lease.take(holder, now).await.unwrap();
    assert_eq!([take(1, 0).await, take(2, 1).await, take(1, 1).await, take(2, turn).await], [true, false, true, false]);
    assert!(take(2, turn + 1).await);
    lease.release(1).await.unwrap();
    assert!(!take(1, turn + 2).await);
    lease.release(2).await.unwrap();
    assert!(take(1, turn + 2).await);
}

async fn a_nul_fails_no_query_and_no_other_vote(location: Location) {
    let store = open(&location).await;
    store.add(Log::HumanBattles, &[battle("real", ["a", "b"], Outcome::Unspecified)]).await.unwrap();
    let (ballot_box, wordy) =
        (BallotBox::open(store.clone()), CastVoteRequest { feedback: "a\0b".into(), ..vote("real") });
    let (odd, real) = join(ballot_box.cast(vote("re\0al"), None), ballot_box.cast(wordy, None)).await;
    assert_eq!((odd.unwrap_err().code(), real.unwrap().feedback.as_str()), (tonic::Code::NotFound, "a\0b"));
    let only = BattleFilter { submission_id: "a\0", ..BattleFilter::default() };
    assert_eq!(store.list(Log::HumanVotes, only, 0, 10).await.unwrap(), []);
}

async fn a_lapsed_battle_loses_its_text_and_still_counts(location: Location) {
    let store = open(&location).await;
    let (ballot_box, began) = (BallotBox::open(store.clone()), now_millis());
    let open = Vec::from_iter((0..=CLEARED_AT_ONCE).map(|id| battle(id, ["a", "b"], Outcome::Unspecified)));
    store.add(Log::HumanBattles, &open).await.unwrap();
    store.clear_battles(began).await.unwrap();
    let voted = ballot_box.cast(vote(0), None).await.unwrap();

    store.clear_battles(now_millis() + 1).await.unwrap();
    let left = store.get(Log::HumanBattles, open.iter().map(|battle| battle.id.as_str()).collect()).await.unwrap();
    assert_eq!(left, vec![Battle::default(); open.len()]);
    assert_eq!(ballot_box.cast(vote(0), None).await.unwrap(), voted);
    assert_eq!(ballot_box.cast(vote(1), None).await.unwrap_err().code(), tonic::Code::NotFound);
    let ledger = Ledger::new(store, &[]);
    assert_eq!(counted(&ledger).await, 1);
    let reliability = ledger.read(HUMAN_BOARD, |board| board.reliability.of("a"));
    assert_eq!((reliability.attempts as usize, reliability.failures), (open.len(), 0));
}

async fn an_earlier_record_has_the_rated_results_of_one_board_from_either_side(location: Location) {
    let (store, began) = (open(&location).await, now_millis());
    let votes = [
        battle(0, ["a", "b"], Outcome::Left),
        battle(1, ["b", "a"], Outcome::Right),
        battle(2, ["b", "a"], Outcome::Left),
        battle(3, ["b", "a"], Outcome::BothBad),
        battle(4, ["a", "b"], Outcome::Void),
        battle(5, ["c", "b"], Outcome::Left),
        Battle { left_out: "not blind".into(), ..battle(6, ["a", "b"], Outcome::Left) },
    ];
    store.add(Log::HumanVotes, &votes).await.unwrap();
    let record =
        async |board, time| store.votes_before(board, "a", time, &Voids::default()).await.unwrap().without_voter;
    assert_eq!(record(HUMAN_BOARD, i64::MAX).await, Record { wins: 2, losses: 1, ties: 1 });
    assert_eq!([record(HUMAN_BOARD, began).await, record("a judge", i64::MAX).await], [Record::default(); 2]);
}

async fn a_small_check_does_not_replace_a_large_one(location: Location) {
    let store = open(&location).await;
    for (num_pairs, shown) in [(5, 5), (6, 6), (100, 100), (7, 100), (30, 30)] {
        store.add_check(&JudgeCheck { judge: "j".into(), num_pairs, ..Default::default() }).await.unwrap();
        assert_eq!(store.latest_check("j").await.unwrap().unwrap().num_pairs, shown);
    }
}

fn voted_by(id: usize, user: &str) -> Battle {
    let voter = Voter { id: user.len().to_string(), key_name: "Shop".into(), user: user.into(), ..Voter::default() };
    Battle { voter: Some(voter), feedback: "text".into(), ..battle(id, ["a", "b"], Outcome::Left) }
}

async fn a_voter_is_listed_voided_in_every_copy_and_erased(location: Location) {
    let (store, ledger) = (open(&location).await, Ledger::new(open(&location).await, &[]));
    let votes =
        Vec::from_iter((0..PACK_SPAN as usize + 6).map(|id| voted_by(id, if id < 3 { "rare\0" } else { "busy" })));
    for votes in votes.chunks(500) {
        store.add(Log::HumanVotes, votes).await.unwrap();
    }
    let listed = store.voters(&Voters::new("SHOP", ""), 0, 10).await.unwrap();
    assert!(listed.iter().map(|voter| voter.num_votes).eq([1027, 3]));
    for (key, user, is_void, expected) in
        [("", "busy", true, 3), ("shop", "", true, 0), ("", "busy", false, 0), ("shop", "", false, 1030)]
    {
        store.set_void(&Voters::new(key, user), is_void).await.unwrap();
        assert_eq!(counted(&ledger).await, expected);
    }

    let erased =
        store.erase(&Voters::new("shop", "rare\0"), |battle| Battle { feedback: String::new(), ..battle }).await;
    let with_feedback =
        store.list(Log::HumanVotes, BattleFilter { with_feedback: true, ..Default::default() }, 0, 1).await;
    assert_eq!((erased.unwrap(), &with_feedback.unwrap()[0].1), (3, &votes[3]));
    assert_eq!(store.get(Log::HumanVotes, vec!["2"]).await.unwrap()[0].feedback, "");
}

async fn an_opinion_is_asked_for_once_and_meets_its_vote(location: Location) {
    let store = open(&location).await;
    let shown = [0, 1].map(|id| Battle { outcome: Outcome::Unspecified.into(), ..voted_by(id, "ann") });
    store.add(Log::HumanBattles, &shown).await.unwrap();
    store.add(Log::HumanVotes, &[voted_by(0, "ann")]).await.unwrap();
    assert_eq!([store.judge_start("j", 5).await.unwrap(), store.judge_start("j", 9).await.unwrap()], [5, 5]);
    assert_eq!(store.unjudged(Log::HumanBattles, "j", i64::MAX, 9).await.unwrap(), []);
    for log in [Log::HumanVotes, Log::HumanBattles] {
        let [battle] = &store.unjudged(log, "j", 0, 9).await.unwrap()[..] else { panic!("one battle is due") };
        store.add_opinion("j", battle, Outcome::Right).await.unwrap();
    }
    let mut found = Vec::from_iter(store.latest_opinions("j", 9).await.unwrap().into_iter().map(|it| it.vote_outcome));
    found.sort();
    assert_eq!(found, [None, Some(Outcome::Left as i32)]);
}

async fn signals_count_once_and_a_later_thumb_replaces_the_first(location: Location) {
    let (store, exposure) = (open(&location).await, reply_id::exposure("chat", "a", "shop".into(), "ann"));
    for num_replies in [1, 2] {
        store.add_exposures(vec![gauntlet_proto::v1::Exposure { num_replies, ..exposure.clone() }]).await.unwrap();
    }
    let reply = ReplyId::parse(&reply_id::new(&exposure)).unwrap();
    assert_eq!(store.exposure(&reply.exposure_id).await.unwrap().unwrap().2, "ann");
    join_all([Signal::Retry; 3].map(|it| store.add_signal(&reply, it))).await.into_iter().for_each(Result::unwrap);
    for signal in [Signal::ThumbUp, Signal::ThumbDown] {
        store.add_signal(&reply, signal).await.unwrap();
    }
    store.clear_signals(i64::MAX).await.unwrap();
    let found = store.user_signals("a", "chat").await.unwrap().remove(0);
    assert_eq!([found.replies, found.retries, found.thumbs_up, found.thumbs_down], [3, 1, 0, 1]);
}
