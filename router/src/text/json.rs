//! Parses JSON as JavaScript writes it, where a string that was cut may end in half of a surrogate pair.

use serde_json::Value;

/// Parses JSON, and reads a lone surrogate as U+FFFD. An agent sends its history with every turn, so a refusal would
/// end its session.
pub fn parse_json(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes).or_else(|_| serde_json::from_slice(&without_lone_surrogates(bytes)))
}

fn without_lone_surrogates(bytes: &[u8]) -> Vec<u8> {
    const UNIT_BYTES: usize = r"\ud800".len();
    let unit = |at: usize| {
        let digits = bytes.get(at..at + UNIT_BYTES)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = bytes.to_vec();
    let mut at = 0;
    while at < bytes.len() {
        at += match unit(at) {
            Some(0xd800..=0xdbff) if matches!(unit(at + UNIT_BYTES), Some(0xdc00..=0xdfff)) => 2 * UNIT_BYTES,
            Some(0xd800..=0xdfff) => {
                mended[at..at + UNIT_BYTES].copy_from_slice(br"\ufffd");
                UNIT_BYTES
            }
            _ if bytes[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_surrogates_are_replaced() {
        let parsed = parse_json(br#""\ud83d \ud83d\ud83d\ude00 \uDE00 \\ud83d""#).unwrap();
        assert_eq!(parsed, "\u{fffd} \u{fffd}😀 \u{fffd} \\ud83d");
    }
}
