package checkpoint

// Inspect returns a directory that is only to be read. Unlike Open it writes
// nothing, so it works on a read-only volume. The result has no ID.
func Inspect(path string) *Dir { return &Dir{path: path} }
