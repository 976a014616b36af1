//go:build linux

package main

import (
	"context"
	"errors"
)

func (r *rank) train(context.Context) error { return errors.ErrUnsupported }
