//go:build !linux

package bench

func bind(_, _ int) {}
