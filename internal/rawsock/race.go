//go:build race

package rawsock

// RaceDetector reports whether the program was built with -race.
const RaceDetector = true
