//! Byte counts as people read and write them.

use std::{fmt, str::FromStr};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// A number of bytes that prints as `1.5 GiB`, and parses from `1.5G`, `512MiB` or `4096`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let amount = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = [0, 0, 1, 2, 2][power];
        f.pad(&format!("{amount:.decimals$} {}", UNITS[power]))
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a size; write it like 512M or 6.5G");
        let (amount, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let amount: f64 = amount.trim().parse().map_err(|_| invalid())?;
        let power = match unit.trim().to_ascii_lowercase().as_str() {
            "" | "b" => 0,
            "k" | "kb" | "kib" => 1,
            "m" | "mb" | "mib" => 2,
            "g" | "gb" | "gib" => 3,
            "t" | "tb" | "tib" => 4,
            _ => return Err(invalid()),
        };
        if amount < 0.0 || (power == 0 && amount.fract() != 0.0) {
            return Err(invalid());
        }
        Ok(Self((amount * 1024f64.powi(power)) as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_binary_units() {
        for (text, bytes) in [("6G", 6 << 30), (" 1.5 GiB ", 3 << 29), ("512mb", 512 << 20), ("4096", 4096)] {
            assert_eq!(text.parse::<Size>().unwrap(), Size(bytes));
        }
        for text in ["", "G", "-1G", "6.5", "6X", "inf", "1e3"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_unit() {
        assert_eq!(Size(0).to_string(), "0 B");
        assert_eq!(Size(3 << 19).to_string(), "1.5 MiB");
        assert_eq!(Size(5 << 28).to_string(), "1.25 GiB");
    }
}
