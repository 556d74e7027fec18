//! Guesses a sequence's next tokens from the last time that it ended the same way.

/// A longer match predicts no better than this one.
const LONGEST_MATCH: usize = 4;

/// Returns what followed the longest, and then the latest, earlier occurrence of the reply's end, in the prompt or the
/// reply. A longer match is likelier to go on, so the guess is as long as the match.
pub fn guess<'a>(prompt: &'a [u32], reply: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
    let token = move |at: usize| if at < prompt.len() { prompt[at] } else { reply[at - prompt.len()] };
    let (total, mut length, mut next) = (prompt.len() + reply.len(), 0, 0);
    for end in (1..total).rev() {
        let matched = (1..=LONGEST_MATCH.min(end)).take_while(|back| token(end - back) == token(total - back)).count();
        if matched > length {
            (length, next) = (matched, end);
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    (next..total.min(next + length)).map(token)
}

#[cfg(test)]
mod tests {
    /// The guess must not depend on where the prompt ends.
    fn guess(history: &[u32]) -> Vec<u32> {
        let guesses = (0..=history.len()).map(|at| Vec::from_iter(super::guess(&history[..at], &history[at..])));
        guesses.reduce(|first, other| if first == other { first } else { panic!("{first:?} {other:?}") }).unwrap()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guess(&[1, 2, 3, 4, 9, 2, 5, 1, 2]), [3, 4]);
        assert_eq!(guess(&[2, 3, 2, 5, 2]), [5]);
        assert_eq!(guess(&[7, 7, 7]), [7]);
        assert!(guess(&[1, 2, 3]).is_empty() && guess(&[]).is_empty());
    }
}
