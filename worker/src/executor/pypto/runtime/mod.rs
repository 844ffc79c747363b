//! What all PyPTO programs have in common: their bundle, the sizes of the runtime's rings, and the list of mismatches.

pub mod bundle;
pub mod mismatches;
pub mod rings;
