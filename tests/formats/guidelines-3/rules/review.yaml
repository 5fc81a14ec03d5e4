# A later entry overrides an earlier one.
- id: g-870b45af0c88
  status: pinned
  text: Use the upper tray.
  was: When you call `print`, pass `tray="upper"`, to avoid the error "the printer needs the tray "upper"".
