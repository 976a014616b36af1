//go:build linux && system && long

package e2e

import (
	"testing"
	"time"
)

func TestCollectivesGoOnForAMinuteWithoutEtcd(t *testing.T) { withoutEtcd(newBed(t), time.Minute) }

func TestARankThatComputesForAMinuteIsNotEvicted(t *testing.T) { computing(newBed(t), time.Minute) }
