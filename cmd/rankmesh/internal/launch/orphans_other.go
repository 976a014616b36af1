//go:build !linux

package launch

func adoptOrphans() {}
