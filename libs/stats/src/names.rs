use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// Maps entries' names to numbers, from 0 in order of first appearance.
#[derive(Clone, Debug, Default)]
pub struct Names {
    all: Vec<String>,
    /// The table holds only places in `all`, so that each name is kept once.
    numbers: HashTable<u32>,
    hasher: RandomState,
}

impl Names {
    pub fn all(&self) -> &[String] {
        &self.all
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        let found = self.numbers.find(self.hasher.hash_one(name), |&number| self.all[number as usize] == name);
        found.map(|&number| number as usize)
    }

    pub fn enter(&mut self, name: &str) -> u32 {
        let hash_of = |&number: &u32| self.hasher.hash_one(self.all[number as usize].as_str());
        let place = self.numbers.entry(self.hasher.hash_one(name), |&it| self.all[it as usize] == name, hash_of);
        let number = *place.or_insert(self.all.len() as u32).get();
        if number as usize == self.all.len() {
            self.all.push(name.to_owned());
        }
        number
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        self.all == other.all
    }
}
