package client_test

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	// Defaults only: the command line is parsed later.
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "30"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

// same returns an error unless a call succeeded with the wanted result. The
// call fills got, so the order in which arguments are evaluated is no matter.
func same[T comparable](err error, got []T, want ...T) error {
	if err == nil && !slices.Equal(got, want) {
		return fmt.Errorf("got %.300s, want %.300s", fmt.Sprint(got), fmt.Sprint(want))
	}
	return err
}

// failsWith returns an error unless err is of the class and has all the words.
func failsWith(err, class error, words ...string) error {
	if !errors.Is(err, class) {
		return errors.Join(fmt.Errorf("want an error of class %q", class.Error()), err)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			return fmt.Errorf("want %q in the error: %w", word, err)
		}
	}
	return nil
}

// about says which case an error belongs to.
func about(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), err)
}
