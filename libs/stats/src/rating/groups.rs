use super::terms::Term;

/// The connected components of the graph of matches, without lone entries. The largest comes first, and each is sorted.
pub fn connected(entries: usize, terms: &[Term]) -> Vec<Vec<usize>> {
    let mut parents = Vec::from_iter(0..entries);
    for played in terms {
        let [left, right] = [played.left, played.right].map(|entry| root(&mut parents, entry));
        parents[left.max(right)] = left.min(right);
    }
    let mut groups = vec![Vec::new(); entries];
    (0..entries).for_each(|entry| groups[root(&mut parents, entry)].push(entry));
    groups.retain(|group| group.len() > 1);
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    groups
}

fn root(parents: &mut [usize], mut entry: usize) -> usize {
    while parents[entry] != entry {
        parents[entry] = parents[parents[entry]];
        entry = parents[entry];
    }
    entry
}
