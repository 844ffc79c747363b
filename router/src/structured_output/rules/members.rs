//! The rules for a list in which each member comes at most once: an object's properties, or a set's items.

use crate::structured_output::lark::Lark;

/// A parametric rule remembers the members so far in this many bits.
pub const MAX_UNORDERED: usize = 64;

#[derive(Default)]
pub struct Members {
    /// The rule of each listed member, and whether the member is required.
    pub listed: Vec<(String, bool)>,
    /// The rule of the members that are not listed, which may come any number of times.
    pub others: Option<String>,
    /// The terminal between two members, if there is one.
    pub separator: String,
    /// Bounds on the number of listed members, which hold only when they may come in any order.
    pub least: u64,
    pub most: Option<u64>,
}

impl Members {
    /// Returns the rule for the members in any order. A list that is too long to track keeps its order.
    pub fn in_any_order(mut self, lark: &mut Lark) -> String {
        if !(1..=MAX_UNORDERED).contains(&self.listed.len()) {
            return self.in_order(lark);
        }
        self.listed.sort_by_key(|(_, required)| !required);
        let required = self.listed.iter().filter(|(_, required)| *required).count();
        let rest = lark.declare();
        let separator = &self.separator;
        let most = self.most.filter(|&most| most < self.listed.len() as u64);
        let mut firsts = Vec::new();
        let mut laters = Vec::new();
        for (bit, (member, _)) in self.listed.iter().enumerate() {
            let unused = format!("bit_clear({bit})");
            let allowed =
                most.map_or(unused.clone(), |most| format!("and({unused}, bit_count_lt(_, {most}))"));
            firsts.push(format!("{member} {rest}::{:#x}", 1_u64 << bit));
            laters.push(format!("{separator} {member} {rest}::set_bit({bit}) %if {allowed}"));
        }
        if let Some(other) = &self.others {
            firsts.push(format!("{other} {rest}::0x0"));
            laters.push(format!("{separator} {other} {rest}::_"));
        }
        laters.push(match required {
            0 => format!("\"\" %if bit_count_ge(_, {})", self.least),
            _ => format!("\"\" %if is_ones([0:{required}])"),
        });
        firsts.extend((required == 0 && self.least == 0).then(|| "\"\"".into()));
        lark.define(&format!("{rest}::_"), &laters.join(" | "));
        lark.rule(&firsts.join(" | "))
    }

    /// Returns the rule that keeps to the bounds, for a list in which no member is required. Where members are listed,
    /// it admits no others. Those that are not listed can repeat, so only one of them is sure to count.
    pub fn counted(self, lark: &mut Lark) -> Option<String> {
        if self.most.is_some_and(|most| most < self.least.max(1)) {
            return None;
        }
        let Some(other) = self.others.as_ref().filter(|_| self.listed.is_empty()) else {
            let fits = (self.least.max(1)..MAX_UNORDERED as u64).contains(&(self.listed.len() as u64));
            return fits.then(|| Self { others: None, ..self }.in_any_order(lark));
        };
        let further = match self.most {
            Some(1) => String::new(),
            Some(most) => format!("({} {other}){{0,{}}}", self.separator, most - 1),
            None => format!("({} {other})*", self.separator),
        };
        let optional = if self.least == 0 { "?" } else { "" };
        (self.least <= 1).then(|| lark.rule(&format!("({other} {further}){optional}")))
    }

    pub fn in_order(self, lark: &mut Lark) -> String {
        let separator = &self.separator;
        // `first` and `later` are the rules for the rest of the list, before its first member and after it.
        let (mut first, mut later) = match &self.others {
            Some(other) => {
                let later = lark.rule(&format!("({separator} {other})*"));
                (lark.rule(&format!("({other} {later})?")), later)
            }
            None => ("\"\"".into(), "\"\"".into()),
        };
        for (member, required) in self.listed.iter().rev() {
            let skipping = |rest: &str| if *required { String::new() } else { format!(" | {rest}") };
            first = lark.rule(&format!("{member} {later}{}", skipping(&first)));
            later = lark.rule(&format!("{separator} {member} {later}{}", skipping(&later)));
        }
        first
    }
}
