//! Numbers that carry their own derivative through any calculation.

use std::ops::{Add, Mul, Sub};

/// What a factorization needs of its numbers. The default is zero.
pub trait Number: Copy + Default + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    fn reciprocal(self) -> Self;
}

impl Number for f64 {
    fn reciprocal(self) -> Self {
        self.recip()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Dual {
    pub value: f64,
    pub slope: f64,
}

impl Number for Dual {
    fn reciprocal(self) -> Self {
        let value = self.value.recip();
        Self { value, slope: -self.slope * value * value }
    }
}

impl Add for Dual {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, slope: self.slope + other.slope }
    }
}

impl Sub for Dual {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { value: self.value - other.value, slope: self.slope - other.slope }
    }
}

impl Mul for Dual {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self { value: self.value * other.value, slope: self.value * other.slope + self.slope * other.value }
    }
}
