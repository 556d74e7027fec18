//! Guesses a sequence's next tokens from the last time that it ended the same way.

/// A longer match predicts no better than this one.
const LONGEST_MATCH: usize = 4;

/// Returns what followed the longest, and then the latest, earlier occurrence of the end of `history`. A longer match is
/// likelier to go on, so the guess is as long as the match.
pub fn guess(history: &[u32]) -> &[u32] {
    let (mut length, mut next) = (0, 0);
    for end in (1..history.len()).rev() {
        let pairs = history[..end].iter().rev().zip(history.iter().rev());
        let matched = pairs.take(LONGEST_MATCH).take_while(|(earlier, latest)| earlier == latest).count();
        if matched > length {
            (length, next) = (matched, end);
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    &history[next..history.len().min(next + length)]
}

#[cfg(test)]
mod tests {
    use super::guess;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guess(&[1, 2, 3, 4, 9, 2, 5, 1, 2]), [3, 4]);
        assert_eq!(guess(&[2, 3, 2, 5, 2]), [5]);
        assert_eq!(guess(&[7, 7, 7]), [7]);
        assert!(guess(&[1, 2, 3]).is_empty() && guess(&[]).is_empty());
    }
}
