//! Text and JSON files, read as editors really save them. Errors name the file and the key.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::{Map, Value};

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and line ends become LF, as in Python.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    check_not_lfs_pointer(path, &bytes)?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let valid_start = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = valid_start.matches('\n').count() + 1;
        bail!(
            "cannot read {}: line {line} is not {}; save the file as UTF-8",
            path.display(),
            encoding.name()
        );
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Fails if `start`, the beginning of the file at `path`, is that of a Git LFS pointer.
pub fn check_not_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        bail!(
            "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
            path.display()
        );
    }
    Ok(())
}

/// Reads the JSON object that a file holds, exactly as it is written.
pub fn read_object(path: &Path) -> Result<Value> {
    let value: Value =
        serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not JSON", path.display()))?;
    ensure!(value.is_object(), "{}: expected a JSON object", path.display());
    Ok(value)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    from_value(&read_object(path)?).with_context(|| path.display().to_string())
}

/// Reads a file as [`read_json`] does, or returns the default if there is no such file.
pub fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if is_present(path) { read_json(path) } else { Ok(T::default()) }
}

/// Returns whether anything is at `path`. A broken link counts, so that reading it fails instead of passing it over.
pub fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Deserializes `value`, naming the key of whatever is wrong.
pub fn from_value<T: DeserializeOwned>(value: &Value) -> Result<T> {
    from_object(value.as_object().context("expected a JSON object")?).map_err(|error| anyhow!("{error}"))
}

/// Deserializes an object whose numbers, and lists of them, may spell an integer as `3.0`, as languages with one kind of number do.
pub fn from_object<T: DeserializeOwned>(
    object: &Map<String, Value>,
) -> Result<T, serde_path_to_error::Error<serde_json::Error>> {
    let integers: Vec<_> = object.values().map(float_as_integer).collect();
    let values = object.values().zip(&integers).map(|(value, integer)| integer.as_ref().unwrap_or(value));
    serde_path_to_error::deserialize(MapDeserializer::new(object.keys().map(String::as_str).zip(values)))
}

/// Returns `value` with its whole floats as integers, or `None` if it should be read as it is.
fn float_as_integer(value: &Value) -> Option<Value> {
    /// A float of this size or more may have lost digits.
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    if let Value::Array(items) = value
        && items.iter().any(Value::is_f64)
    {
        return items
            .iter()
            .map(|item| float_as_integer(item).or(item.is_number().then(|| item.clone())))
            .collect();
    }
    let float =
        value.as_f64().filter(|float| value.is_f64() && float.fract() == 0.0 && float.abs() < EXACT)?;
    Some((float as i64).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        read_text(file.path())
    }

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let saved = "\u{feff}a\r\n中😀\r";
        let little: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in ["a\n中😀\n".as_bytes(), saved.as_bytes(), &little, &big] {
            assert_eq!(read(bytes).unwrap(), "a\n中😀\n");
        }
    }

    #[test]
    fn a_whole_float_is_an_integer_but_not_inside_an_object_or_once_inexact() {
        let read = |text| from_value::<Value>(&serde_json::from_str(text).unwrap()).unwrap().to_string();
        let given = r#"{"a":3.0,"b":[-1.0,2,0.5],"c":{"d":1.0},"e":9007199254740992.0}"#;
        assert_eq!(read(given), r#"{"a":3,"b":[-1,2,0.5],"c":{"d":1.0},"e":9007199254740992.0}"#);
    }

    #[test]
    fn another_encoding_is_refused_by_line() {
        assert!(format!("{:#}", read(b"a\ncaf\xe9\n").unwrap_err()).contains("line 2 is not UTF-8"));
        assert!(format!("{:#}", read(b"\xff\xfea\0b").unwrap_err()).contains("line 1 is not UTF-16LE"));
    }
}
