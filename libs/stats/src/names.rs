use foldhash::HashMap;

/// Entries' names, numbered from 0 in the order in which they first came.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    all: Vec<String>,
    numbers: HashMap<String, u32>,
}

impl Names {
    pub fn all(&self) -> &[String] {
        &self.all
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).map(|&number| number as usize)
    }

    pub fn enter(&mut self, name: &str) -> u32 {
        self.numbers.get(name).copied().unwrap_or_else(|| {
            self.all.push(name.to_owned());
            *self.numbers.entry(name.to_owned()).or_insert(self.all.len() as u32 - 1)
        })
    }
}
