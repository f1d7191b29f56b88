"""The record of a step, and how it is measured.

A `Recorder` asks its monitors what they need, has `Meter` measure that once, and hands all of them one `StepRecord`.
"""
