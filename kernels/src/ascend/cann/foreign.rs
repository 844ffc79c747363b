//! How a foreign function is declared: once. One line of a table gives the Rust function that calls
//! it, its entry in the list of symbols to look for, and its prototype in C++, which a test compiles
//! against the vendor's headers.

use std::ffi::c_void;
use std::sync::OnceLock;

use super::library::Library;
use crate::{Error, Result};

pub struct Function {
    /// The symbol's name. An operator goes by that of its second phase.
    pub name: &'static str,
    pub library: Library,
    pub is_operator: bool,
    /// Whether the back end can do without it.
    pub is_optional: bool,
    /// The C++ types of the result and of each argument. An operator has those of its first phase.
    pub(super) types: fn() -> Vec<String>,
    pub(super) addresses: OnceLock<Option<Vec<usize>>>,
}

impl Function {
    /// Returns the function's symbol, or those of an operator's two phases.
    pub fn symbols(&self) -> Vec<String> {
        let planning = self.is_operator.then(|| format!("{}GetWorkspaceSize", self.name));
        planning.into_iter().chain([self.name.into()]).collect()
    }

    /// Returns the C++ type of a pointer to the first symbol.
    pub fn prototype(&self) -> String {
        let types = (self.types)();
        format!("{} (*)({})", types[0], types[1..].join(", "))
    }

    pub fn is_present(&self) -> bool {
        self.addresses().is_ok()
    }

    /// Returns the address of each symbol.
    pub(super) fn addresses(&self) -> Result<&[usize]> {
        self.addresses.get_or_init(|| self.library.find(&self.symbols())).as_deref().ok_or_else(|| {
            Error::Unsupported(match self.library.open() {
                Ok(file) => format!("{file} has no {}; CANN 9.1 is needed", self.name),
                Err(advice) => advice,
            })
        })
    }
}

/// Fails if the installed CANN lacks any of `functions`, which `feature` needs.
pub fn require<'a>(functions: impl IntoIterator<Item = &'a Function>, feature: &str) -> Result<()> {
    let missing = functions.into_iter().filter(|function| !function.is_present());
    let names: Vec<_> = missing.map(|function| function.name).collect();
    if names.is_empty() {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "the installed CANN lacks {}; {feature} needs CANN 9.1",
        names.join(", ")
    )))
}

/// A number, and the C++ expression that must equal it.
pub struct Constant {
    pub expression: &'static str,
    pub value: i64,
}

/// A type that crosses the boundary.
pub trait CType {
    fn c_name() -> String;
}

impl<T: CType> CType for *const T {
    fn c_name() -> String {
        format!("{} const*", T::c_name())
    }
}

impl<T: CType> CType for *mut T {
    fn c_name() -> String {
        format!("{}*", T::c_name())
    }
}

macro_rules! c_types {
    ($($rust:ty => $name:expr),* $(,)?) => {$(
        impl $crate::ascend::cann::foreign::CType for $rust {
            fn c_name() -> String {
                $name.into()
            }
        }
    )*};
}
pub(super) use c_types;

c_types! {
    c_void => "void", bool => "bool", i8 => "int8_t", i32 => "int32_t", i64 => "int64_t", u32 => "uint32_t",
    u64 => "uint64_t", usize => "size_t", f32 => "float", f64 => "double",
}

/// What a foreign function returns, and how that tells of failure.
pub trait Outcome {
    type Value;
    fn check(self, call: &'static str) -> Result<Self::Value>;
}

/// Declares plain functions, and `FUNCTIONS`. Each becomes an `unsafe fn` that returns a `Result`.
macro_rules! functions {
    ($($library:ident, optional: $optional:literal {
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*
    })*) => {
        pub const FUNCTIONS: &[&Function] = &[$($(&declared::$name),*),*];

        mod declared {
            use super::*;
            $($(pub static $name: Function = Function {
                name: stringify!($name),
                library: Library::$library,
                is_operator: false,
                is_optional: $optional,
                types: || vec![<$result>::c_name(), $(<$type>::c_name()),*],
                addresses: std::sync::OnceLock::new(),
            };)*)*
        }

        $($(pub unsafe fn $name($($argument: $type),*) -> Result<<$result as Outcome>::Value> {
            let address = declared::$name.addresses()?[0];
            // SAFETY: this is the prototype in the vendor's header. The caller answers for the arguments.
            let outcome = unsafe {
                std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $result>(address)($($argument),*)
            };
            outcome.check(stringify!($name))
        })*)*
    };
}
pub(super) use functions;

/// Declares C enums, then plain numbers, and `CONSTANTS`.
macro_rules! constants {
    (
        $(enum $enum:ident { $($variant:ident = $number:literal),* $(,)? })*
        $(const $name:ident: $type:ty = $value:literal;)*
    ) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(transparent)]
            pub struct $enum(pub i32);
            c_types!($enum => stringify!($enum));
            $(pub const $variant: $enum = $enum($number);)*
        )*
        $(pub const $name: $type = $value;)*

        pub const CONSTANTS: &[Constant] = &[
            $(
                Constant { expression: concat!("sizeof(", stringify!($enum), ")"), value: size_of::<$enum>() as i64 },
                $(Constant { expression: concat!(stringify!($enum), "::", stringify!($variant)), value: $number },)*
            )*
            $(Constant { expression: stringify!($name), value: $value },)*
        ];
    };
}
pub(super) use constants;
